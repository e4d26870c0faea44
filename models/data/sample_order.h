#pragma once

#include <cstdint>
#include <span>
#include <utility>

namespace muond {

// Which of `count` samples a run takes as its `position`th. Each epoch takes each sample once, in
// an order that is a pure function of the seed and the epoch, and that takes no memory.
[[nodiscard]] std::int64_t sample_at(std::int64_t position, std::int64_t count, std::uint64_t seed);

// Which source of a mixture gives a run's `position`th sample, and how many that source has given
// before. Over any run of positions, each source's share is its weight's to within a few samples.
[[nodiscard]] std::pair<std::size_t, std::int64_t> source_at(std::int64_t position,
                                                             std::span<const double> weights);

}  // namespace muond
