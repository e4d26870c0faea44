#pragma once

#include "core/comm/communicator.h"
#include "core/state/saved_state.h"
#include "muond/v1/checkpoint.pb.h"

namespace muond {

// One rank's state at one step, in memory of its own, so that training can go on beside a save.
struct Snapshot {
  // `position` has what a session does not know: step, schedulers, data, environment and job. The
  // rows of `saved` are on the CPU.
  Snapshot(v1::Manifest position, SavedState saved);

  // From all ranks' `hash_rows`, summed.
  [[nodiscard]] std::string fingerprint(const std::vector<std::int64_t>& row_hashes) const;

  // Lacks the shards and the fingerprint.
  v1::Manifest manifest;
  SavedState state;
  // The file of those buffers that training may change, or nothing.
  std::string buffers;
  // On rank 0: where a task's streams stand. The step decides that, so the fingerprint leaves it
  // out.
  std::string streams;
};

[[nodiscard]] std::vector<SavedParameter> saved_parameters(const v1::Manifest& manifest);
void write_order(const ElementOrder& order, v1::SavedParameter& saved);

}  // namespace muond
