#include "core/optim/gradient_norm.h"

#include <ATen/ops/zeros.h>

#include "core/kernels/staging.h"

namespace muond {
namespace {

constexpr std::int64_t kScaleDoubles = sizeof(GradientScale) / sizeof(double);

}  // namespace

at::Tensor gradient_squares(const StepContext& context) {
  const std::int64_t count = std::ssize(context.parameters);
  at::Tensor sums =
      at::zeros({count, exact_sum::kWords}, at::device(context.device).dtype(at::kLong));
  auto* words = sums.data_ptr<std::int64_t>();
  std::vector<RowDotOp> dots;
  for (int index = 0; index < std::ssize(context.plan.pieces); ++index) {
    const Piece& piece = context.plan.pieces[index];
    if (piece.rank != context.comm.rank() || !context.plan.tensors[piece.tensor].trainable)
      continue;
    const Elements gradient = elements_of(context.gradients.gradient(index));
    dots.push_back({piece.rows, context.parameters[piece.tensor].cols, gradient, gradient.data,
                    words + std::int64_t{piece.tensor} * exact_sum::kWords, nullptr});
  }
  context.kernels.run(dots);
  return sums;
}

GradientNorm::GradientNorm(const StepContext& context, const at::Tensor& sums, double divisor) {
  const std::int64_t count = sums.size(0);
  const auto* words = sums.const_data_ptr<std::int64_t>();
  results_ = at::zeros({kScaleDoubles + count}, sums.options().dtype(at::kDouble));
  double* squares = results_.data_ptr<double>() + kScaleDoubles;
  context.kernels.run(std::array{SquaredNormOp{count, words, divisor, squares}});
  context.kernels.run(std::array{
      ClipOp{count, squares, divisor, context.settings.max_grad_norm, scale_in(results_)}});
  on_host_ = fetch_later(results_);
}

std::span<const double> GradientNorm::squares() const {
  return std::span(on_host_.const_data_ptr<double>(), on_host_.numel()).subspan(kScaleDoubles);
}

}  // namespace muond
