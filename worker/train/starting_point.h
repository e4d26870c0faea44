#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/formats/run_folder.h"
#include "models/workload.h"
#include "muond/v1/worker_link.pb.h"
#include "worker/checkpoint/checkpoint_reader.h"

namespace muond {

struct StartingPoint {
  // Absent for a start from the initial weights.
  std::optional<CheckpointReader> checkpoint;
  // Whether that is another run's checkpoint, from which this run was forked.
  bool is_origin = false;
};

// Collective. Finds the newest checkpoint that verifies. Each damaged one is set aside, with a
// warning. Throws kUnreachable if one cannot be read just now, kDamaged rather than start a run
// over that has saved, and kRefused for a checkpoint of another experiment.
[[nodiscard]] StartingPoint find_starting_point(const RunFolder& folder, const v1::Attempt& attempt,
                                                Communicator& comm,
                                                std::vector<std::string>& warnings);

// Puts a task's streams where the checkpoint has them.
void load_streams(const CheckpointReader& checkpoint, const v1::Job& job, const Workload& workload);

}  // namespace muond
