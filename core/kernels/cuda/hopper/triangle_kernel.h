#pragma once

#include "core/kernels/cuda/hopper/tiles.h"

namespace muond::cuda::hopper {

// out = alpha (a b + share * addend), for a batch of symmetric results.
template <typename T>
struct TriangleLaunch {
  template <typename Element>
  struct Matrices {
    Element* data;
    std::int64_t matrix_stride;
    std::int64_t row_stride;
  };

  CUtensorMap a;
  CUtensorMap b;
  int matrices;
  int side;
  int terms;
  float alpha;
  float share;
  // Its data is null if nothing is added.
  Matrices<const T> addend;
  Matrices<T> out;
};

// A block makes a square tile, with a warpgroup for each 64 of its rows.
template <int kTileSide, int kSlotCount, int kBlocksPerProcessor, unsigned kLag>
struct TriangleShape {
  static constexpr int kSide = kTileSide;
  static constexpr int kThreads = kSide / kBox * kGroupThreads;
  static constexpr int kResidentBlocks = kBlocksPerProcessor;
  static constexpr int kFactorBytes = kSide * kRowBytes;
  using Stream = Ring<kSlotCount, 2 * kFactorBytes, kLag>;
  static constexpr int kBarriersAt = kSlotCount * 2 * kFactorBytes;
  static constexpr int kBytes = kBarriersAt + Stream::kBarrierBytes;

  [[nodiscard]] __host__ __device__ static int tiles(int side) {
    const int strips = (side + kSide - 1) / kSide;
    return strips * (strips + 1) / 2;
  }
};

// 64 terms of a factor's `kLines` lines, which run down the columns of its matrix or along the
// rows.
template <int kLines, bool kIsDown>
struct Factor {
  __device__ void fetch(const CUtensorMap& map, int matrix, int line, int term,
                        Address barrier) const {
    tile.fetch(map, matrix, kIsDown ? term : line, kIsDown ? line : term, barrier);
  }
  [[nodiscard]] __device__ std::uint64_t terms(int step) const {
    return kIsDown ? tile.rows(step) : tile.columns(step);
  }

  Tile<kIsDown ? kBox : kLines, kIsDown ? kLines : kBox> tile;
};

template <typename S, typename T, bool kIsADown, bool kIsBDown>
__global__ void __launch_bounds__(S::kThreads, S::kResidentBlocks)
    triangle_matmul(const __grid_constant__ TriangleLaunch<T> launch) {
  const int matrix = static_cast<int>(blockIdx.x / S::tiles(launch.side));
  int across = static_cast<int>(blockIdx.x % S::tiles(launch.side));
  int down = 0;
  while (across > down) across -= ++down;
  const int left = across * S::kSide;
  const int group = __shfl_sync(~0U, static_cast<int>(threadIdx.x / kGroupThreads), 0);
  const int top = down * S::kSide + group * kBox;

  const Address memory = dynamic_shared_memory();
  const typename S::Stream ring{memory, memory + S::kBarriersAt};
  if (threadIdx.x == 0) ring.create(S::kThreads / 32);
  __syncthreads();

  Sums<S::kSide> sums{};
  const auto row_of = [&](const auto& matrices, int half) {
    const int row = top + sums.row(half);
    return row < launch.side && matrices.data != nullptr
               ? matrices.data + matrix * matrices.matrix_stride + row * matrices.row_stride + left
               : nullptr;
  };
  const auto fetch = [&](int tile, Address slot, Address barrier) {
    Factor<S::kSide, kIsADown>{slot}.fetch(launch.a, matrix, down * S::kSide, tile * kBox, barrier);
    Factor<S::kSide, kIsBDown>{slot + S::kFactorBytes}.fetch(launch.b, matrix, left, tile * kBox,
                                                             barrier);
  };
  const auto start_from_addend = [&] {
    if (launch.addend.data == nullptr) return;
    sums.load(row_of(launch.addend, 0), row_of(launch.addend, 1), launch.side - left);
    sums.each([&](int, float& x) { x *= launch.share; });
  };
  const auto multiply = [&](int, Address slot) {
    if (top >= launch.side) return;
    const Factor<kBox, kIsADown> a{slot + group * kBoxBytes};
    const Factor<S::kSide, kIsBDown> b{slot + S::kFactorBytes};
    pin(sums.values);
    begin_matmuls();
#pragma unroll
    for (int step = 0; step < kBox / kTerms; ++step)
      wgmma<true, T, kIsADown, kIsBDown>(sums.values, a.terms(step), b.terms(step));
    commit_matmuls();
    finish(sums);
  };
  ring.stream((launch.terms + kBox - 1) / kBox, 2 * S::kFactorBytes, fetch, start_from_addend,
              multiply);

  sums.each([&](int, float& x) { x *= launch.alpha; });
  const Rounded<S::kSide, T> result(sums);
  result.store(0, row_of(launch.out, 0), launch.side - left);
  result.store(1, row_of(launch.out, 1), launch.side - left);
  if (across == down) return;
  result.store_transposed(
      launch.out.data + matrix * launch.out.matrix_stride + left * launch.out.row_stride + top,
      launch.out.row_stride, launch.side - top);
}

}  // namespace muond::cuda::hopper
