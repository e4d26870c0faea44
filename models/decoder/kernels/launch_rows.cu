#include <algorithm>

#include "models/decoder/kernels/eight_elements.h"
#include "models/decoder/kernels/launch.h"

namespace muond::cuda {
namespace {

using ops::Eight;

constexpr int kWarpThreads = 32;
constexpr int kMostRowThreads = 1024;

// A block's threads. Its reductions have an order that depends on the row's layout alone.
template <bool kHasEights>
struct Threads {
  // With runs of eight, only a single row may have columns left over.
  template <typename Body>
  __device__ void each(std::int64_t rows, std::int64_t cols, Body body) const {
    const auto width = static_cast<unsigned>(cols);
    const auto count = static_cast<unsigned>(rows * cols);
    const auto visit = [&](auto run, unsigned i) {
      rows == 1 ? body(run, 0, i) : body(run, i / width, i % width);
    };
    const unsigned in_eights = kHasEights ? count - count % Eight::kCount : 0;
    if constexpr (kHasEights) {
#pragma unroll 2
      for (unsigned i = threadIdx.x * Eight::kCount; i < in_eights; i += blockDim.x * Eight::kCount)
        visit(ops::EightElements(), i);
    }
    for (unsigned i = in_eights + threadIdx.x; i < count; i += blockDim.x)
      visit(ops::OneElement(), i);
  }

  template <typename Term, typename Combine>
  __device__ float reduce(std::int64_t count, float neutral, Term term, Combine combine) const {
    float partial = neutral;
    each(1, count, [&](auto run, std::int64_t, std::int64_t i) {
      const auto terms = term(run, i);
#pragma unroll
      for (int k = 0; k < decltype(run)::kCount; ++k)
        partial = combine(partial, ops::element_of(terms, k));
    });
    const auto over_warp = [&](float x) {
#pragma unroll
      for (int bit = 1; bit < kWarpThreads; bit *= 2) x = combine(x, __shfl_xor_sync(~0U, x, bit));
      return x;
    };
    __shared__ float by_warp[kMostRowThreads / kWarpThreads];
    const unsigned lane = threadIdx.x % kWarpThreads;
    partial = over_warp(partial);
    if (lane == 0) by_warp[threadIdx.x / kWarpThreads] = partial;
    __syncthreads();
    partial = over_warp(lane < blockDim.x / kWarpThreads ? by_warp[lane] : neutral);
    __syncthreads();
    return partial;
  }

  template <typename Term>
  __device__ float largest(std::int64_t count, Term term) const {
    return reduce(count, -INFINITY, term, [](float a, float b) { return fmaxf(a, b); });
  }

  template <typename Term>
  __device__ float sum(std::int64_t count, Term term) const {
    return reduce(count, 0, term, [](float a, float b) { return a + b; });
  }
};

template <typename Op, bool kHasEights>
__global__ void __launch_bounds__(kMostRowThreads) row_kernel(const Op op) {
  run_row(op, blockIdx.x, Threads<kHasEights>());
}

// A vocabulary's row is read three times. In the largest blocks, few enough rows are under way for
// the L2 cache to hold them.
unsigned threads_for(const ops::RowLayout& layout) {
  constexpr std::int64_t kVocabulary = 32'000;
  constexpr std::int64_t kUsualThreads = 256;
  if (layout.elements >= kVocabulary) return kMostRowThreads;
  const std::int64_t runs = layout.elements / (layout.has_eights ? Eight::kCount : 1);
  return std::clamp<std::int64_t>(runs / kWarpThreads * kWarpThreads, kWarpThreads, kUsualThreads);
}

template <typename Op>
cudaError_t launch_rows(const Op& op, cudaStream_t stream) {
  if (op.rows == 0) return cudaSuccess;
  const ops::RowLayout layout = layout_of(op);
  cudaLaunchConfig_t config{};
  config.gridDim = static_cast<unsigned>(op.rows);
  config.blockDim = threads_for(layout);
  config.stream = stream;
  return cudaLaunchKernelEx(&config,
                            layout.has_eights ? row_kernel<Op, true> : row_kernel<Op, false>, op);
}

}  // namespace

cudaError_t launch(const RowOp& op, cudaStream_t stream) {
  return std::visit([=](const auto& chosen) { return launch_rows(chosen, stream); }, op);
}

}  // namespace muond::cuda
