#include "models/data/sample_order.h"

#include <array>
#include <bit>
#include <cmath>
#include <numeric>

#include "core/base/hash.h"

namespace muond {

// A Feistel network permutes the next power of four; it is applied again until the value is in
// range.
std::int64_t sample_at(std::int64_t position, std::int64_t count, std::uint64_t seed) {
  constexpr std::uint64_t kRounds = 6;
  const auto limit = static_cast<std::uint64_t>(count);
  const std::uint64_t epoch = position / count;
  const auto half_bits = (std::bit_width(limit - 1) + 1) / 2;
  const std::uint64_t mask = (std::uint64_t{1} << half_bits) - 1;

  std::uint64_t value = position % count;
  do {
    for (std::uint64_t round = 0; round < kRounds; ++round) {
      const std::array<std::uint64_t, 3> key{epoch, round, value & mask};
      const std::uint64_t noise =
          hash64({reinterpret_cast<const char*>(key.data()), sizeof key}, seed);
      value = (value & mask) << half_bits | ((value >> half_bits ^ noise) & mask);
    }
  } while (value >= limit);
  return static_cast<std::int64_t>(value);
}

// The first source takes its share of the positions, evenly spaced, and the rest share what is left
// in the same way.
std::pair<std::size_t, std::int64_t> source_at(std::int64_t position,
                                               std::span<const double> weights) {
  constexpr int kFractionBits = 62;
  std::size_t source = 0;
  for (; source + 1 < weights.size(); ++source) {
    const double rest =
        std::accumulate(weights.begin() + std::ssize(weights.first(source)), weights.end(), 0.0);
    const auto share = static_cast<__int128>(std::ldexp(weights[source] / rest, kFractionBits));
    const auto taken_before = [&](std::int64_t at) {
      return static_cast<std::int64_t>(at * share >> kFractionBits);
    };
    if (taken_before(position + 1) > taken_before(position))
      return {source, taken_before(position)};
    position -= taken_before(position);
  }
  return {source, position};
}

}  // namespace muond
