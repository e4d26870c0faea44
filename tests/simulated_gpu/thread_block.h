#pragma once

#include <array>
#include <cstdint>
#include <cstring>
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
extern Coordinate block_size;

// One kernel runs at a time.
void run_grid(std::int64_t blocks, unsigned threads, const std::function<void()>& kernel);

// A kernel's threads call these.
void meet_block();
void meet_warp();
// Lets the others run until this holds.
void wait_until(const std::function<bool()>& condition);

// A warp's threads meet, and each gets what all have given, by lane. That lasts until they next
// meet.
using Gift = std::array<std::uint32_t, 4>;
[[nodiscard]] const Gift* share_in_warp(const Gift& gift);

// The value that `lane` gives.
template <typename T>
[[nodiscard]] T shuffle(T value, unsigned lane) {
  Gift gift{};
  std::memcpy(gift.data(), &value, sizeof value);
  std::memcpy(&value, share_in_warp(gift)[lane].data(), sizeof value);
  return value;
}

}  // namespace simulated_gpu
