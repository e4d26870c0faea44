#include <algorithm>
#include <cmath>
#include <numbers>

#include "models/decoder/kernels/hopper/attention_passes.h"
#include "models/decoder/kernels/launch.h"

namespace muond::cuda {
namespace hopper {
namespace {

// With narrow heads, several warpgroups share a multiprocessor, so that one's softmax runs beside
// another's matmuls. The registers set how many.
template <int kWidth>
struct Shapes {
  static constexpr bool kIsNarrow = kWidth == 64;
  using Forward = Shape<kWidth, 2, 128, kIsNarrow ? 2 : 3, kIsNarrow ? 2 : 1, 1>;
  using ToQueries = Shape<kWidth, 2, 64, 4, kIsNarrow ? 2 : 1, 2>;
  using ToKeys = Shape<kWidth, kIsNarrow ? 3 : 2, 64, 4, 1, 2, kNoteBytes>;
};

// `heads` are those that the blocks hold, and each streams `streamed` heads of the other side.
template <typename S>
cudaError_t run(void (*kernel)(AttentionLaunch), AttentionLaunch& launch, int heads,
                double streamed, cudaStream_t stream) {
  constexpr double kCachedBytes = 24 << 20;
  const AttentionOp& op = launch.op;
  const double bytes = streamed * op.tokens / op.parts * op.width * 4;
  const int all = op.parts * heads;
  const int sections = std::min(all, static_cast<int>(std::ceil(all * bytes / kCachedBytes)));
  launch.section = (all + sections - 1) / sections;
  return launch_blocks<S>(kernel, launch, all * ((op.longest + S::kRows - 1) / S::kRows), stream);
}

template <typename All>
cudaError_t run_passes(AttentionLaunch& launch, cudaStream_t stream) {
  using Forward = typename All::Forward;
  using ToQueries = typename All::ToQueries;
  using ToKeys = typename All::ToKeys;
  const AttentionOp& op = launch.op;
  const double sharing = static_cast<double>(op.heads) / op.key_heads;
  if (op.of_output.data == nullptr)
    return run<Forward>(attention_forward<Forward>, launch, op.heads, 1 / sharing, stream);
  if (const cudaError_t status =
          run<ToQueries>(attention_to_queries<ToQueries>, launch, op.heads, 1 / sharing, stream))
    return status;
  return run<ToKeys>(attention_to_keys<ToKeys>, launch, op.key_heads, sharing, stream);
}

cudaError_t prepare(AttentionLaunch& launch) {
  const AttentionOp& op = launch.op;
  launch.scale = 1 / std::sqrt(static_cast<float>(op.width));
  launch.exponent_scale = launch.scale * std::numbers::log2e_v<float>;
  cudaError_t status = cudaSuccess;
  const auto map = [&](CUtensorMap& boxes, AttentionOp::Heads heads, std::int64_t count) {
    if (status != cudaSuccess || heads.data == nullptr) return;
    status = map_boxes(boxes, heads.data, 1, op.tokens, count * op.width,
                       op.tokens * heads.row_stride, heads.row_stride);
  };
  map(launch.queries, op.queries, op.heads);
  map(launch.keys, op.keys, op.key_heads);
  map(launch.values, op.values, op.key_heads);
  map(launch.of_output, op.of_output, op.heads);
  return status;
}

}  // namespace
}  // namespace hopper

cudaError_t launch(const ops::AttentionOp& op, cudaStream_t stream) {
  using namespace hopper;
  AttentionLaunch given{.op = op};
  if (const cudaError_t status = prepare(given)) return status;
  return op.width == 64 ? run_passes<Shapes<64>>(given, stream)
                        : run_passes<Shapes<128>>(given, stream);
}

}  // namespace muond::cuda
