#pragma once

#include <string>
#include <vector>

#include "core/optim/routing.h"
#include "muond/v1/checkpoint.pb.h"

namespace muond {

// Warnings about rates that are allowed, and seldom meant. `parent` is the manifest that
// a fork starts from, or null.
[[nodiscard]] std::vector<std::string> rate_notes(const v1::Job& job,
                                                  const std::vector<Parameter>& parameters,
                                                  const v1::Manifest* parent);

}  // namespace muond
