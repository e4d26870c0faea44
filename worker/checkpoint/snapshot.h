#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/session.h"
#include "muond/v1/checkpoint.pb.h"

namespace muond {

// One rank's state at one step, in memory of its own, so that training can go on beside a save.
struct Snapshot {
  // Lacks the shards and the fingerprint.
  v1::Manifest manifest;
  // On the CPU.
  std::vector<StateRows> rows;
};

// `position` has what the optimizer does not know: step, schedulers, data, environment and job.
[[nodiscard]] Snapshot take_snapshot(const ShardedOptimizer& optimizer, v1::Manifest position);

// Hashes each row with its kind and its place, and adds the hashes up per parameter. The sum of
// this over all ranks does not depend on who holds which rows.
[[nodiscard]] std::vector<std::int64_t> hash_rows(const Snapshot& snapshot);

// A hash of all masters and optimizer state by parameter name, from all ranks' `hash_rows` summed.
[[nodiscard]] std::string fingerprint(const v1::Manifest& manifest,
                                      const std::vector<std::int64_t>& row_hashes);

}  // namespace muond
