#pragma once

#include <cstdint>
#include <span>
#include <utility>

namespace muond {

// Which of `count` samples a run takes as its `position`th. Each epoch takes each sample once, in
// an order that is a pure function of the seed and the epoch, and that takes no memory.
[[nodiscard]] std::int64_t sample_at(std::int64_t position, std::int64_t count, std::uint64_t seed);

// Divides `count` samples between training and validation, in the same way for every seed.
// python/muond/_worker/batches.py divides a task's through this too.
struct Split {
  std::int64_t count = 0;
  std::int64_t held_out = 0;
  bool holds_out_end = false;

  // Places from 0 on are the samples to train on, and the last `held_out` those to validate on.
  [[nodiscard]] std::int64_t sample(std::int64_t place) const {
    constexpr std::uint64_t kSeed = 0x76616c;
    return holds_out_end || held_out == 0 ? place : sample_at(place, count, kSeed);
  }
};

// Which source of a mixture gives a run's `position`th sample, and how many that source has given
// before. Over any run of positions, each source's share is its weight's to within a few samples.
[[nodiscard]] std::pair<std::size_t, std::int64_t> source_at(std::int64_t position,
                                                             std::span<const double> weights);

}  // namespace muond
