#include "core/kernels/cuda/launch.h"
#include "core/ops/exact_sum.h"

namespace muond::cuda {
namespace {

// The op that holds this block's tile.
template <typename Op>
__device__ TiledOp<Op> find_op(const TiledOp<Op>* table, int ops) {
  int low = 0;
  for (int high = ops; high - low > 1;) {
    const int middle = (low + high) / 2;
    (table[middle].first_tile <= blockIdx.x ? low : high) = middle;
  }
  return table[low];
}

struct StridedLoop {
  std::int64_t first;
  std::int64_t end;

  template <typename Body>
  __host__ __device__ void operator()(Body body) const {
    for (std::int64_t i = first; i < end; i += kBlockThreads) body(i);
  }
};

template <typename Op>
__device__ void run_tile(const Op& op, std::int64_t tile) {
  const std::int64_t start = tile * kTileElements;
  run(op, StridedLoop{start + threadIdx.x, min(op.count, start + kTileElements)});
}

// One warp per row. Integer atomics give the same total in any order.
__device__ void run_tile(const RowDotOp& op, std::int64_t tile) {
  __shared__ std::int64_t total[exact_sum::kWords];
  if (threadIdx.x < exact_sum::kWords) total[threadIdx.x] = 0;
  __syncthreads();

  const int lane = threadIdx.x % kDotLanes;
  const std::int64_t first = tile * rows_per_tile(op);
  const std::int64_t end = min(op.rows, first + rows_per_tile(op));
  for (std::int64_t row = first + threadIdx.x / kDotLanes; row < end;
       row += kBlockThreads / kDotLanes) {
    double dot = 0;
    with_pointer(op.a, [&](const auto* all) {
      const auto* a = all + row * op.cols;
      const auto* b = static_cast<decltype(all)>(op.b) + row * op.cols;
      const auto add_terms = [&](auto other) {
#pragma unroll 8
        for (std::int64_t i = lane; i < op.cols; i += kDotLanes) {
          const double x = static_cast<float>(a[i]);
          dot = fma(x, other(i, x), dot);  // The product is exact, so fusing changes nothing.
        }
      };
      if (a == b) {
        add_terms([](std::int64_t, double x) { return x; });
      } else {
        add_terms([&](std::int64_t i, double) { return double{static_cast<float>(b[i])}; });
      }
    });
    for (int half = kDotLanes / 2; half > 0; half /= 2) dot += __shfl_down_sync(~0U, dot, half);
    if (lane != 0) continue;
    if (op.per_row != nullptr) op.per_row[row] = dot;
    if (op.exact_total == nullptr) continue;
    exact_sum::add(dot, [&](int word, std::int64_t amount) {
      exact_sum::add_atomically(total + word, amount);
    });
  }

  __syncthreads();
  if (op.exact_total != nullptr && threadIdx.x < exact_sum::kWords) {
    exact_sum::add_atomically(op.exact_total + threadIdx.x, total[threadIdx.x]);
  }
}

template <typename Op>
__global__ void __launch_bounds__(kBlockThreads, 8)
    tiled_kernel(const TiledOp<Op>* table, int ops) {
  const TiledOp<Op> found = find_op(table, ops);
  run_tile(found.op, blockIdx.x - found.first_tile);
}

template <typename Op>
cudaError_t launch_tiles(std::span<const Op> ops, const void* table, cudaLaunchConfig_t grid) {
  return cudaLaunchKernelEx(&grid, tiled_kernel<Op>, static_cast<const TiledOp<Op>*>(table),
                            static_cast<int>(ops.size()));
}

}  // namespace

cudaError_t launch(const OpList& ops, const void* table, std::int64_t tiles, cudaStream_t stream) {
  return std::visit([=](auto list) { return launch_tiles(list, table, grid_of(tiles, stream)); },
                    ops);
}

}  // namespace muond::cuda
