#pragma once

#include "core/state/saved_state.h"

namespace muond {

// Hashes each row with its kind and its place, and adds the hashes up per parameter. The sum of
// this over all ranks does not depend on who holds which rows. The rows are on the CPU.
[[nodiscard]] std::vector<std::int64_t> hash_rows(const SavedState& state);

// A hash of all masters and optimizer state by parameter name, from all ranks' `hash_rows` summed,
// and of each named schedule's position.
[[nodiscard]] std::string fingerprint(
    const std::vector<SavedParameter>& parameters, const std::vector<std::int64_t>& row_hashes,
    const std::vector<std::pair<std::string, std::int64_t>>& schedules);

}  // namespace muond
