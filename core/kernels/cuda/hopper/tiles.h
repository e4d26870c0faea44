#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>

#ifdef __CUDACC__
#include "core/kernels/cuda/hopper/instructions.h"
#endif

// Tiles of 16-bit matrices on Hopper: how they reach shared memory, and how a warpgroup of four
// warps multiplies them.
//
// TMA copies boxes of 64 by 64 elements, in its 128-byte swizzle. A tile is a panel of boxes for
// each 64 of its columns, and starts at a multiple of 1,024 bytes.
namespace muond::cuda::hopper {

inline constexpr int kBox = 64;
inline constexpr int kRowBytes = 128;
inline constexpr int kBoxBytes = kBox * kRowBytes;
inline constexpr int kGroupThreads = 128;
// The terms of one `wgmma`.
inline constexpr int kTerms = 16;

// `matrices` of [rows, cols]. The strides are in elements, and multiples of 8.
[[nodiscard]] inline cudaError_t map_boxes(CUtensorMap& map, const void* data,
                                           std::int64_t matrices, std::int64_t rows,
                                           std::int64_t cols, std::int64_t matrix_stride,
                                           std::int64_t row_stride) {
  // The driver is asked for it, so that the library also loads on a host without one.
  static const auto encode = [] {
    void* found = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(found);
  }();
  const cuuint64_t sizes[]{cuuint64_t(cols), cuuint64_t(rows), cuuint64_t(matrices)};
  const cuuint64_t strides[]{cuuint64_t(2 * row_stride), cuuint64_t(2 * matrix_stride)};
  const cuuint32_t box[]{kBox, kBox, 1};
  const cuuint32_t steps[]{1, 1, 1};
  return encode != nullptr &&
                 encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, const_cast<void*>(data), sizes,
                        strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                        CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS
             ? cudaSuccess
             : cudaErrorInvalidValue;
}

// For a kernel whose shape `S` gives its threads and its bytes of shared memory.
template <typename S, typename Given>
[[nodiscard]] cudaError_t launch_blocks(void (*kernel)(Given), const Given& given, int blocks,
                                        cudaStream_t stream) {
  if (const cudaError_t status =
          cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, S::kBytes))
    return status;
  cudaLaunchConfig_t config{};
  config.gridDim = blocks;
  config.blockDim = S::kThreads;
  config.dynamicSmemBytes = S::kBytes;
  config.stream = stream;
  return cudaLaunchKernelEx(&config, kernel, given);
}

template <int kRows, int kCols>
struct Tile {
  static constexpr int kPanelBytes = kRows * kRowBytes;
  static constexpr int kBytes = kCols / kBox * kPanelBytes;

  // One thread calls it.
  __device__ void fetch(const CUtensorMap& map, int matrix, int top, int left,
                        Address barrier) const {
#pragma unroll
    for (int box = 0; box < kBytes / kBoxBytes; ++box) {
      copy_box(start + box * kBoxBytes, map, left + box / (kRows / kBox) * kBox,
               top + box % (kRows / kBox) * kBox, matrix, barrier);
    }
  }

  // The descriptors of the `step`th 16 terms, where those are columns, and where they are rows.
  [[nodiscard]] __device__ std::uint64_t columns(int step) const {
    return descriptor(step * kTerms / kBox * kPanelBytes + step * kTerms % kBox * 2, 16);
  }
  [[nodiscard]] __device__ std::uint64_t rows(int step) const {
    return descriptor(step * kTerms * kRowBytes, kPanelBytes);
  }

  Address start;

 private:
  [[nodiscard]] __device__ std::uint64_t descriptor(int offset, int leading_bytes) const {
    constexpr std::uint64_t kEightRowsApart = std::uint64_t{8 * kRowBytes / 16} << 32;
    constexpr std::uint64_t kSwizzled = std::uint64_t{1} << 62;
    return kSwizzled | kEightRowsApart | (start / 16 + offset / 16 + (leading_bytes / 16 << 16));
  }
};

// Each thread of a quad has a pair from each of four runs of 16 bytes, and gets the run that has
// its own number; or the other way round. All threads call it.
__device__ inline uint4 trade_in_quad(std::uint32_t a, std::uint32_t b, std::uint32_t c,
                                      std::uint32_t d) {
  const auto trade = [](std::uint32_t& low, std::uint32_t& high, int bit) {
    const bool is_high = (threadIdx.x & bit) != 0;
    const std::uint32_t got = __shfl_xor_sync(~0U, is_high ? low : high, bit);
    low = is_high ? got : low;
    high = is_high ? high : got;
  };
  trade(a, b, 1), trade(c, d, 1), trade(a, c, 2), trade(b, d, 2);
  return {a, b, c, d};
}

// A thread's share of a warpgroup's 64 rows. It has two rows, and two neighbours among each eight
// columns. The four threads of a quad have the same rows.
template <int kCols>
struct Sums {
  static constexpr int kCount = kCols / 2;

  // Which of the thread's two rows `values[i]` is in; and the row and column themselves.
  [[nodiscard]] __device__ static constexpr int half(int i) { return i / 2 % 2; }
  [[nodiscard]] __device__ static int row(int half) {
    return threadIdx.x % kGroupThreads / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
  }
  [[nodiscard]] __device__ static int col(int i) { return i / 4 * 8 + i % 2 + threadIdx.x % 4 * 2; }

  // Calls `body(i, values[i])`.
  template <typename Body>
  __device__ void each(Body body) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) body(i, values[i]);
  }

  // Reads the first `cols`, a multiple of 8, of the thread's two rows. The rest, and a null row,
  // are zeros. All threads call it.
  template <typename T>
  __device__ void load(const T* first_row, const T* second_row, int cols) {
    // All loads are under way before the first is awaited.
    uint4 runs[kCols / 16]{};
#pragma unroll
    for (int i = 0; i < kCols / 16; ++i) {
      const T* const row = i % 2 == 0 ? first_row : second_row;
      const int col = i / 2 * 32 + 8 * static_cast<int>(threadIdx.x % 4);
      if (row != nullptr && col < cols) runs[i] = *reinterpret_cast<const uint4*>(row + col);
    }
#pragma unroll
    for (int i = 0; i < kCols / 16; ++i) {
      const uint4 own = trade_in_quad(runs[i].x, runs[i].y, runs[i].z, runs[i].w);
      const std::uint32_t pairs[]{own.x, own.y, own.z, own.w};
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        const auto bits = static_cast<std::uint16_t>(pairs[k / 2] >> k % 2 * 16);
        values[i / 2 * 16 + k / 2 * 4 + i % 2 * 2 + k % 2] = T(bits, T::from_bits());
      }
    }
  }

  float values[kCount];
};

// Sums rounded to 16 bits. They lie as the left factor of a matmul does.
template <int kCols, typename T = c10::BFloat16>
struct Rounded {
  __device__ explicit Rounded(const Sums<kCols>& sums) {
#pragma unroll
    for (int i = 0; i < kCols / 4; ++i)
      pairs[i] = pack<T>(sums.values[2 * i], sums.values[2 * i + 1]);
  }

  // Writes the first `cols` of the thread's row `half` to `row`, unless that is null. All threads
  // call it, and `cols` is a multiple of 8.
  __device__ void store(int half, T* row, int cols = kCols) const {
#pragma unroll
    for (int left = 0; left < kCols; left += 32) {
      const std::uint32_t* own = pairs + left / 4 + half;
      const uint4 run = trade_in_quad(own[0], own[2], own[4], own[6]);
      const int col = left + 8 * static_cast<int>(threadIdx.x % 4);
      if (row != nullptr && col < cols) *reinterpret_cast<uint4*>(row + col) = run;
    }
  }

  // Writes the transpose of the warpgroup's first `rows`, a multiple of 8. All threads call it.
  __device__ void store_transposed(T* corner, std::int64_t row_stride, int rows) const {
    const int row = static_cast<int>(threadIdx.x % kGroupThreads / 32 * 16 + threadIdx.x % 2 * 8);
    const int col = static_cast<int>(threadIdx.x % 32 / 4 + threadIdx.x % 4 / 2 * 8);
#pragma unroll
    for (int left = 0; left < kCols; left += 16) {
      const std::uint32_t* own = pairs + left / 4;
      const std::uint32_t blocks[]{transpose_block(own[0]), transpose_block(own[1]),
                                   transpose_block(own[2]), transpose_block(own[3])};
      const uint4 run = trade_in_quad(blocks[0], blocks[1], blocks[2], blocks[3]);
      if (row < rows) *reinterpret_cast<uint4*>(corner + (left + col) * row_stride + row) = run;
    }
  }

  std::uint32_t pairs[kCols / 4];
};

// Starts sums = a b'.
template <int kCols, int kWidth>
__device__ void start_product(Sums<kCols>& sums, Tile<kBox, kWidth> a, Tile<kCols, kWidth> b) {
  begin_matmuls();
  wgmma<false>(sums.values, a.columns(0), b.columns(0));
#pragma unroll
  for (int step = 1; step < kWidth / kTerms; ++step)
    wgmma<true>(sums.values, a.columns(step), b.columns(step));
  commit_matmuls();
}

// Starts sums += a b.
template <int kInner, int kCols>
__device__ void start_adding(Sums<kCols>& sums, Rounded<kInner>& a, Tile<kInner, kCols> b) {
  pin(sums.values);
  pin(a.pairs);
  begin_matmuls();
#pragma unroll
  for (int step = 0; step < kInner / kTerms; ++step)
    wgmma(sums.values, a.pairs + 4 * step, b.rows(step));
  commit_matmuls();
}

// Waits for the matmuls into these sums, after which `kLater` more were started.
template <int kLater = 0, typename... All>
__device__ void finish(All&... sums) {
  wait_for_matmuls<kLater>();
  (pin(sums.values), ...);
}

// The slots in shared memory through which a stream of tiles passes. Every warp takes and releases
// each tile in turn, and the block's first thread refills the slot of the tile `kLag` before its
// own. A lag of 1 holds the warpgroups in step.
template <int kSlots, int kSlotBytes, unsigned kLag = (kSlots > 2 ? 2 : 1)>
struct Ring {
  static constexpr int kBarrierBytes = 16 * kSlots;

  // One thread calls it, before a barrier of the block.
  __device__ void create(int warps) const {
    for (int slot = 0; slot < kSlots; ++slot) {
      create_barrier(filled(slot), 1);
      create_barrier(filled(slot) + 8, warps);
    }
  }

  // `fetch(tile, slot, barrier)` starts the copies of `bytes` for a tile.
  template <typename Fetch>
  __device__ void fill(unsigned tile, int bytes, Fetch fetch) const {
    if (tile >= kSlots) wait_for_phase(filled(tile) + 8, tile / kSlots - 1);
    arrive_and_expect(filled(tile), bytes);
    fetch(tile, slot(tile), filled(tile));
  }

  // Calls `meanwhile()` while the first are on their way, and then `use(tile, slot)` for each of
  // `count` tiles. All threads call it.
  template <typename Fetch, typename Meanwhile, typename Use>
  __device__ void stream(unsigned count, int bytes, Fetch fetch, Meanwhile meanwhile,
                         Use use) const {
    if (threadIdx.x == 0) {
      for (unsigned tile = 0; tile < kSlots && tile < count; ++tile) fill(tile, bytes, fetch);
    }
    __syncwarp();
    meanwhile();
    for (unsigned tile = 0; tile < count; ++tile) {
      if (threadIdx.x == 0 && tile >= kLag && tile - kLag + kSlots < count)
        fill(tile - kLag + kSlots, bytes, fetch);
      __syncwarp();
      wait_for_phase(filled(tile), tile / kSlots);
      use(tile, slot(tile));
      __syncwarp();
      if (threadIdx.x % 32 == 0) arrive(filled(tile) + 8);
    }
  }

  Address slots;
  Address barriers;

 private:
  [[nodiscard]] __device__ Address slot(unsigned tile) const {
    return slots + tile % kSlots * kSlotBytes;
  }
  [[nodiscard]] __device__ Address filled(unsigned tile) const {
    return barriers + tile % kSlots * 16;
  }
};

}  // namespace muond::cuda::hopper
