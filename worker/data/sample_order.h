#pragma once

#include <cstdint>

namespace muond {

// Which of `count` samples a run takes as its `position`th. Each epoch takes each sample once, in
// an order that is a pure function of the seed and the epoch, and that takes no memory.
[[nodiscard]] std::int64_t sample_at(std::int64_t position, std::int64_t count, std::uint64_t seed);

}  // namespace muond
