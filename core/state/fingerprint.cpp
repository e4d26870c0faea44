#include "core/state/fingerprint.h"

#include <map>

#include "core/base/hash.h"

namespace muond {
namespace {

// A row's 128-bit hash is added as four 32-bit parts, so that the sums cannot overflow.
constexpr std::size_t kParts = 4;

}  // namespace

std::vector<std::int64_t> hash_rows(const SavedState& state) {
  std::vector<std::int64_t> sums(state.parameters.size() * kParts);
  for (const StateRows& rows : state.rows) {
    const std::string_view bytes(static_cast<const char*>(rows.values.const_data_ptr()),
                                 rows.values.nbytes());
    const std::size_t row_bytes = rows.values.size(1) * sizeof(float);
    const std::uint64_t kind_seed = hash64(rows.kind, 0);
    for (std::int64_t row = 0; row < rows.values.size(0); ++row) {
      const auto hash =
          hash128(bytes.substr(row * row_bytes, row_bytes), kind_seed + rows.first_row + row);
      for (std::size_t part = 0; part < kParts; ++part) {
        sums[rows.parameter * kParts + part] +=
            static_cast<std::uint32_t>(hash.at(part / 2) >> (part % 2 * 32));
      }
    }
  }
  return sums;
}

std::string fingerprint(const std::vector<SavedParameter>& parameters,
                        const std::vector<std::int64_t>& row_hashes,
                        const std::vector<std::pair<std::string, std::int64_t>>& schedules) {
  std::map<std::string, std::size_t> by_name;
  for (std::size_t index = 0; index < parameters.size(); ++index)
    by_name[parameters[index].name] = index;
  Hasher hasher;
  for (const auto& [name, index] : by_name) {
    const SharedState& shared = parameters[index].shared;
    hasher.add(std::uint64_t{name.size()}).add(name).add(shared.updates);
    for (std::size_t part = 0; part < kParts; ++part) hasher.add(row_hashes[index * kParts + part]);
    for (const auto& [kind, numbers] : shared.per_matrix) {
      for (const float number : numbers) hasher.add(number);
    }
  }
  for (const auto& [group, steps] : schedules) hasher.add(group).add(steps);
  return hasher.hex();
}

}  // namespace muond
