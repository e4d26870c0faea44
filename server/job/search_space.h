#pragma once

#include <string>
#include <vector>

#include "muond/v1/coordinator.pb.h"

namespace muond {

// Each is KEY=VALUE.
using Settings = std::vector<std::string>;

struct SearchSpace {
  // Each point of the grid with each draw.
  std::vector<Settings> points;
  // One that is empty, if the request names no seeds.
  std::vector<Settings> seeds;
};

// Throws kInvalid.
[[nodiscard]] SearchSpace search_space_of(const v1::StartSweepRequest& request);

// "JOB,muon.lr=0.02,seed=1".
[[nodiscard]] std::string name_with(const std::string& job, const Settings& settings);

}  // namespace muond
