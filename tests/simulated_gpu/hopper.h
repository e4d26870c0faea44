#pragma once

#include <cuda.h>
#include <cuda_runtime.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <span>

// What core/kernels/cuda/hopper/instructions.h has, in C++. A copy lands as early as it may, and a
// matmul reads its tiles and writes its sums as late as it may, so a missing wait spoils the
// result.
namespace muond::cuda::hopper {

using Address = std::uint32_t;

// Fills so much shared memory with NaN, and makes any access past it a fault.
void reserve_shared_memory(std::size_t bytes);

Address dynamic_shared_memory();
float4 load_shared(Address place);

void create_barrier(Address barrier, int arrivals);
void arrive(Address barrier);
void arrive_and_expect(Address barrier, int bytes);
void wait_for_phase(Address barrier, unsigned phase);

void copy_box(Address to, const CUtensorMap& map, int col, int row, int matrix, Address barrier);
void copy_bytes(Address to, const void* from, int bytes, Address barrier);

inline float fast_exp2(float x) { return std::exp2(x); }

template <typename T>
std::uint32_t pack(float first, float second) {
  return T(first).x | std::uint32_t{T(second).x} << 16;
}

std::uint32_t transpose_block(std::uint32_t pair);

inline void begin_matmuls() {}
void commit_matmuls();
void run_matmuls(std::size_t batches_left);
template <int kBatchesLeft>
void wait_for_matmuls() {
  run_matmuls(kBatchesLeft);
}
template <typename Registers>
void pin(Registers& /*registers*/) {}

// A factor in shared memory.
struct Described {
  std::uint64_t descriptor;
  // Whether the terms run down its columns.
  bool is_transposed;
};
void queue_matmul(std::span<float> sum, bool adds, Described a, Described b, bool is_half);
void wgmma(std::span<float> sum, const std::uint32_t* a, std::uint64_t b);

template <bool kAdds, typename T = c10::BFloat16, bool kIsADown = false, bool kIsBDown = false>
void wgmma(std::span<float> sum, std::uint64_t a, std::uint64_t b) {
  queue_matmul(sum, kAdds, {a, kIsADown}, {b, kIsBDown}, std::is_same_v<T, c10::Half>);
}

}  // namespace muond::cuda::hopper
