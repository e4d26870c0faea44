#include "worker/train/starting_point.h"

#include "common/checkpoint_folder.h"
#include "core/base/fail.h"

namespace muond {

StartingPoint find_starting_point(const RunFolder& folder, bool forked, Communicator& comm,
                                  std::vector<std::string>& warnings) {
  std::vector<std::int64_t> steps;
  agree(comm, [&] {
    if (comm.rank() == 0) steps = checkpoint_steps(folder.checkpoints());
    return "";
  });
  // Rank 0's list is everyone's, since hosts may see a shared folder change at different times.
  const std::int64_t own_count = std::ssize(steps);
  steps.resize(sum(comm, {&own_count, 1}).front());
  steps = sum(comm, steps);

  for (const std::int64_t step : steps) {
    const fs::path path = checkpoint_path(folder.checkpoints(), step);
    try {
      verify_together(path, comm);
      return {CheckpointReader(path), false};
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kDamaged) throw;
      warnings.push_back(
          fmt::format("passed over the checkpoint of step {}: {}", step, error.what()));
    }
  }
  if (!steps.empty())
    warnings.emplace_back(
        "no checkpoint of this run is good, so it starts again from its beginning");
  if (!forked) return {};
  verify_together(folder.origin(), comm);
  return {CheckpointReader(folder.origin()), true};
}

}  // namespace muond
