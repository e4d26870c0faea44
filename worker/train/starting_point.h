#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/run_folder.h"
#include "worker/checkpoint/checkpoint_reader.h"

namespace muond {

struct StartingPoint {
  // Absent for a start from the initial weights.
  std::optional<CheckpointReader> checkpoint;
  // Whether that is another run's checkpoint, from which this run was forked.
  bool is_origin = false;
};

// Collective. Finds the newest checkpoint that verifies, and adds a warning for each one passed
// over.
[[nodiscard]] StartingPoint find_starting_point(const RunFolder& folder, bool forked,
                                                Communicator& comm,
                                                std::vector<std::string>& warnings);

}  // namespace muond
