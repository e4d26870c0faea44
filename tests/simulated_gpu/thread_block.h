#pragma once

#include <cstdint>
#include <functional>

// Runs a kernel's blocks one after the other, and a block's threads as fibers that take turns at
// its barriers. Both go from the last to the first, which few kernels are written for by accident.
namespace simulated_gpu {

inline constexpr unsigned kWarpThreads = 32;

struct Coordinate {
  unsigned x = 0;
};

// Of the thread that is running.
extern Coordinate thread_index;
extern Coordinate block_index;

// One kernel runs at a time.
void run_grid(std::int64_t blocks, unsigned threads, const std::function<void()>& kernel);

// A kernel's threads call these.
void meet_block();
// The value that the thread `distance` further on in the warp gives, or this one's own at the end.
[[nodiscard]] double shuffle_down(double value, unsigned distance);

}  // namespace simulated_gpu
