#include "core/kernels/cuda/hopper/symmetric_matmul.h"
#include "core/kernels/cuda/hopper/triangle_kernel.h"

namespace muond::cuda {
namespace hopper {
namespace {

// With tiles of 192, the triangles of two matrices of 2,048 fill an H100's 132 multiprocessors.
using LargeTiles = TriangleShape<192, 4, 1, 2>;
using SmallTiles = TriangleShape<128, 3, 2, 1>;

// Whether a factor's terms, which are along `term_axis`, run down the columns of its memory.
bool is_down(const GpuMatmul::Matrices& x, int term_axis) { return x.strides[term_axis] != 1; }

cudaError_t map_factor(CUtensorMap& map, const GpuMatmul::Matrices& x, int term_axis) {
  const int col_axis = is_down(x, term_axis) ? 3 - term_axis : term_axis;
  return map_boxes(map, x.first.data, x.sizes[0], x.sizes[3 - col_axis], x.sizes[col_axis],
                   x.strides[0], x.strides[3 - col_axis]);
}

template <typename S, typename T>
cudaError_t run_triangle(const GpuMatmul& p, cudaStream_t stream) {
  TriangleLaunch<T> launch{
      .matrices = static_cast<int>(p.out.sizes[0]),
      .side = static_cast<int>(p.out.sizes[1]),
      .terms = static_cast<int>(p.a.sizes[2]),
      .alpha = p.alpha,
      .share = p.beta / p.alpha,
      .addend = {p.beta != 0 ? static_cast<const T*>(p.addend.first.data) : nullptr,
                 p.addend.strides[0], p.addend.strides[1]},
      .out = {static_cast<T*>(p.out.first.data), p.out.strides[0], p.out.strides[1]}};
  if (const cudaError_t status = map_factor(launch.a, p.a, 2)) return status;
  if (const cudaError_t status = map_factor(launch.b, p.b, 1)) return status;
  const auto kernel = is_down(p.a, 2)   ? triangle_matmul<S, T, true, true>
                      : is_down(p.b, 1) ? triangle_matmul<S, T, false, true>
                                        : triangle_matmul<S, T, false, false>;
  return launch_blocks<S>(kernel, launch, launch.matrices * S::tiles(launch.side), stream);
}

template <typename T>
cudaError_t run_triangle(const GpuMatmul& p, cudaStream_t stream) {
  // Small tiles waste less at the diagonal and the edge, but read more for each product.
  constexpr double kSmallTilesCost = 1.2 * 128 * 128 / (192 * 192);
  const auto side = static_cast<int>(p.out.sizes[1]);
  return SmallTiles::tiles(side) * kSmallTilesCost < LargeTiles::tiles(side)
             ? run_triangle<SmallTiles, T>(p, stream)
             : run_triangle<LargeTiles, T>(p, stream);
}

bool has_aligned_lines(const GpuMatmul::Matrices& x) {
  const std::int64_t line_stride = x.strides[x.strides[2] == 1 ? 1 : 2];
  return reinterpret_cast<std::uintptr_t>(x.first.data) % 16 == 0 && x.strides[0] % 8 == 0 &&
         line_stride % 8 == 0;
}

}  // namespace
}  // namespace hopper

bool suits_hoppers_triangle(const GpuMatmul& p) {
  using namespace hopper;
  const std::int64_t side = p.out.sizes[1];
  return p.out.first.type != c10::ScalarType::Float && side >= GpuMatmul::kShortestTriangle &&
         side % 8 == 0 && p.alpha != 0 && p.addend.strides[2] == 1 &&
         (!is_down(p.a, 2) || is_down(p.b, 1)) && has_aligned_lines(p.a) &&
         has_aligned_lines(p.b) && has_aligned_lines(p.addend) && has_aligned_lines(p.out);
}

cudaError_t launch_triangle(const GpuMatmul& p, cudaStream_t stream) {
  return p.out.first.type == c10::ScalarType::Half ? hopper::run_triangle<c10::Half>(p, stream)
                                                   : hopper::run_triangle<c10::BFloat16>(p, stream);
}

}  // namespace muond::cuda
