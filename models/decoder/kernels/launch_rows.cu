#include <cub/block/block_reduce.cuh>

#include "core/kernels/cuda/launch.h"
#include "models/decoder/kernels/launch_rows.h"

namespace muond::cuda {
namespace {

// A block's threads. Its reductions have a fixed order.
struct Threads {
  template <typename Body>
  __device__ void each(std::int64_t rows, std::int64_t cols, Body body) const {
    const auto width = static_cast<unsigned>(cols);
    const auto count = static_cast<unsigned>(rows * cols);
#pragma unroll 4
    for (unsigned i = threadIdx.x; i < count; i += kBlockThreads)
      rows == 1 ? body(0, i) : body(i / width, i % width);
  }

  template <typename Term, typename Combine>
  __device__ float reduce(std::int64_t count, float partial, Term term, Combine combine) const {
    using Reduce = cub::BlockReduce<float, kBlockThreads>;
    __shared__ typename Reduce::TempStorage workspace;
    __shared__ float result;
#pragma unroll 4
    for (std::int64_t i = threadIdx.x; i < count; i += kBlockThreads)
      partial = combine(partial, term(i));
    partial = Reduce(workspace).Reduce(partial, combine);
    if (threadIdx.x == 0) result = partial;
    __syncthreads();
    partial = result;
    __syncthreads();
    return partial;
  }

  template <typename Term>
  __device__ float largest(std::int64_t count, Term term) const {
    return reduce(count, -INFINITY, term, [](float a, float b) { return b > a ? b : a; });
  }

  template <typename Term>
  __device__ double sum(std::int64_t count, Term term) const {
    return reduce(count, 0, term, [](float a, float b) { return a + b; });
  }
};

template <typename Op>
__global__ void __launch_bounds__(kBlockThreads) row_kernel(const Op op) {
  run_row(op, blockIdx.x, Threads());
}

template <typename Op>
cudaError_t launch_rows(const Op& op, cudaStream_t stream) {
  const cudaLaunchConfig_t grid = grid_of(op.rows, stream);
  return op.rows > 0 ? cudaLaunchKernelEx(&grid, row_kernel<Op>, op) : cudaSuccess;
}

}  // namespace

cudaError_t launch(const RowOp& op, cudaStream_t stream) {
  return std::visit([=](const auto& chosen) { return launch_rows(chosen, stream); }, op);
}

}  // namespace muond::cuda
