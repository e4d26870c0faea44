#include "core/optim/step_probe.h"

#include <ATen/ops/linalg_eigvalsh.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "core/kernels/exact_sum.h"
#include "core/optim/magma.h"

namespace muond {
namespace {

constexpr double kFixedPoint = 0x1p32;

double mean_square_root(double squares, const Parameter& parameter) {
  return std::sqrt(squares /
                   static_cast<double>(std::max<std::int64_t>(1, parameter.rows * parameter.cols)));
}

}  // namespace

StepProbe::StepProbe(const StepContext& context)
    : context_(context),
      singular_values_(at::zeros({std::ssize(context.plan.matrices), 2}, at::kLong)) {
  for (std::size_t index = 0; const PieceState& own : context.state.pieces) {
    const bool is_measured =
        own.master.defined() && context.plan.tensors[context.plan.pieces[index].tensor].trainable;
    before_.push_back(is_measured ? own.master.clone() : at::Tensor());
    ++index;
  }
}

ByRank StepProbe::bytes(const ShardPlan& plan, bool on_gpu, bool masters_on_host) {
  ByRank scratch(plan.world_size);
  for (const Matrix& matrix : plan.matrices) {
    const std::int64_t side = std::min(matrix.rows, matrix.cols);
    // The Gram matrix and the eigensolver's copy. On a GPU they are FP64, beside a workspace.
    const std::int64_t floats = matrix.rows * matrix.cols + (on_gpu ? 9 : 2) * side * side;
    std::int64_t& own = scratch[plan.batches[matrix.batch].rank];
    own = std::max(own, floats * kFloatBytes);
  }
  for (const Piece& piece : plan.pieces) {
    scratch[piece.rank] =
        std::max(scratch[piece.rank],
                 (masters_on_host ? 3 : 1) * plan.trained_elements(piece) * kFloatBytes);
  }
  for (const Piece& piece : plan.pieces)
    scratch[piece.rank] += masters_on_host ? 0 : plan.trained_elements(piece) * kFloatBytes;
  return scratch;
}

void StepProbe::see_update(std::span<const int> matrices, const at::Tensor& orthogonalized) {
  for (std::int64_t slot = 0; slot < std::ssize(matrices); ++slot) {
    at::Tensor x = orthogonalized[slot].to(at::kFloat);
    if (x.size(0) > x.size(1)) x = x.t();
    // Coefficients of the user's own may diverge, which must not fail the eigensolver.
    at::Tensor gram = x.mm(x.t()).nan_to_num_(1e12, 1e12, -1e12).clamp_(-1e12, 1e12);
    // In FP32, cuSOLVER may not converge on eigenvalues as close together as these.
    if (gram.is_cuda()) gram = gram.to(at::kDouble);
    const at::Tensor values = at::linalg_eigvalsh(gram).cpu().to(at::kDouble).clamp_min(0).sqrt();
    singular_values_[matrices[slot]][0].copy_(values[0].mul(kFixedPoint));
    singular_values_[matrices[slot]][1].copy_(values[-1].mul(kFixedPoint));
  }
}

std::vector<ParameterHealth> StepProbe::finish(const std::vector<bool>& active,
                                               std::span<const double> gradient_squares,
                                               double muon_lr, double adam_lr) const {
  const ShardPlan& plan = context_.plan;
  // Per parameter: the squares of the change, and of the weights.
  const at::Tensor own_squares = at::zeros({std::ssize(active), 2, exact_sum::kWords},
                                           at::device(context_.device).dtype(at::kLong));
  for (std::size_t index = 0; index < before_.size(); ++index) {
    if (!before_[index].defined()) continue;
    const at::Tensor after = context_.state.pieces[index].master.to(context_.device);
    const at::Tensor change = after.sub(before_[index].to(context_.device));
    const auto squares_of = [&](const at::Tensor& x, int column) {
      return RowDotOp{x.size(0),
                      x.size(1),
                      elements_of(x),
                      x.data_ptr(),
                      own_squares[plan.pieces[index].tensor][column].data_ptr<std::int64_t>(),
                      nullptr};
    };
    context_.kernels.run(std::array{squares_of(change, 0), squares_of(after, 1)});
  }
  const at::Tensor squares = context_.comm.sum(own_squares);
  const at::Tensor singular = context_.comm.sum(singular_values_).to(at::kDouble).div(kFixedPoint);

  std::vector<ParameterHealth> all;
  std::int64_t next_matrix = 0;
  for (int index = 0; const Parameter& parameter : context_.parameters) {
    const std::int64_t count = std::ssize(parameter.matrix_rows);
    const at::Tensor own_singular =
        singular.narrow(0, std::exchange(next_matrix, next_matrix + count), count);
    const int tensor = index++;
    if (!active[tensor]) continue;
    const auto rms = [&](int column) {
      return mean_square_root(
          exact_sum::value(squares[tensor][column].const_data_ptr<std::int64_t>()), parameter);
    };
    ParameterHealth& health = all.emplace_back(
        ParameterHealth{tensor, mean_square_root(gradient_squares[tensor], parameter), rms(0),
                        rms(1), adam_lr * parameter.lr_scale});
    if (count == 0) continue;

    const MuonSettings& muon = context_.settings.muon;
    double dampings = 0;
    double rates = 0;
    for (std::int64_t i = 0; i < count; ++i) {
      const double damping =
          muon.magma ? magma_damping(context_.state.shared[tensor].magma_scores[i]) : 1;
      dampings += damping;
      rates += muon_lr * update_scale(muon, parameter.matrix_rows[i], parameter.cols) * damping;
    }
    health.effective_lr = parameter.lr_scale * rates / static_cast<double>(count);
    if (muon.magma) health.magma_damping = dampings / static_cast<double>(count);
    health.singular_values = {own_singular.min().item<double>(), own_singular.max().item<double>()};
  }
  return all;
}

}  // namespace muond
