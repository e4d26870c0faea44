#include "core/optim/step_probe.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <ATen/record_function.h>

#include <cmath>

#include "core/kernels/staging.h"

namespace muond {
namespace {

double mean_square_root(double squares, const Parameter& parameter) {
  return std::sqrt(squares /
                   static_cast<double>(std::max<std::int64_t>(1, parameter.rows * parameter.cols)));
}

std::optional<double> damping_of(const Variants& variants, const SharedState& state,
                                 std::int64_t matrix) {
  for (const auto& [kind, numbers] : state.per_matrix) {
    for (const auto& variant : variants) {
      if (const auto damping = variant->damping(kind, numbers[matrix])) return damping;
    }
  }
  return std::nullopt;
}

}  // namespace

StepProbe::StepProbe(const StepContext& context, const GradientScale* scale)
    : context_(context), scale_(scale) {
  for (int index = 0; index < std::ssize(context.plan.pieces); ++index) {
    const at::Tensor& master = context.state.pieces[index][kMaster];
    if (!master.defined() || !context.plan.tensors[context.plan.pieces[index].tensor].trainable)
      continue;
    const bool is_offloaded = master.device() != context.device;
    copies_[index] = at::empty(master.sizes(), master.options().pinned_memory(is_offloaded));
  }
  blend_masters(0, 1);
}

ByRank StepProbe::bytes(const ShardPlan& plan, bool masters_on_host) {
  ByRank bytes(plan.world_size);
  for (const Batch& batch : plan.batches) {
    bytes[batch.rank] =
        std::max(bytes[batch.rank], std::ssize(batch.matrices) *
                                        SingularRange::bytes(batch.shape.rows, batch.shape.cols));
  }
  for (const Piece& piece : plan.pieces)
    bytes[piece.rank] += masters_on_host ? 0 : plan.trained_elements(piece) * kFloatBytes;
  return bytes;
}

void StepProbe::blend_masters(float keep, float take) const {
  std::vector<BlendOp> ops;
  ops.reserve(copies_.size());
  for (const auto& [index, copy] : copies_) {
    ops.push_back({copy.numel(), copy.data_ptr<float>(),
                   context_.state.pieces[index][kMaster].const_data_ptr<float>(), keep, take,
                   scale_});
  }
  context_.kernels.run(ops);
}

void StepProbe::see_update(std::span<const int> matrices, const at::Tensor& orthogonalized) {
  RECORD_USER_SCOPE("singular_values");
  ranges_.emplace_back(matrices, orthogonalized);
}

void StepProbe::see_masters() {
  blend_masters(-1, 1);
  const at::Tensor sums = at::zeros({std::ssize(context_.parameters), 2, exact_sum::kWords},
                                    at::device(context_.device).dtype(at::kLong));
  std::vector<RowDotOp> dots;
  for (const auto& [index, change] : copies_) {
    std::int64_t* words = sums[context_.plan.pieces[index].tensor].data_ptr<std::int64_t>();
    for (const at::Tensor& x : {change, context_.state.pieces[index][kMaster]}) {
      dots.push_back({x.size(0), x.size(1), elements_of(x), x.data_ptr(), words, nullptr});
      words += exact_sum::kWords;
    }
  }
  context_.kernels.run(dots);
  context_.comm.sum_in_place(sums);
  squares_ = fetch_later(sums);
}

// One rank has each matrix, so an integer sum of their bits hands the values to all.
at::Tensor StepProbe::singular_values() const {
  const at::Tensor all = at::zeros({std::ssize(context_.plan.matrices), 2}, at::kDouble);
  for (const auto& [matrices, range] : ranges_) {
    const at::Tensor values = range.values();
    for (std::int64_t slot = 0; const int matrix : matrices) all[matrix].copy_(values[slot++]);
  }
  const at::Tensor bits = context_.host.sum(all.view(at::kLong));
  return (context_.replicas != nullptr ? context_.replicas->sum(bits) : bits).view(at::kDouble);
}

std::vector<ParameterHealth> StepProbe::finish(const std::vector<bool>& active,
                                               std::span<const double> gradient_squares,
                                               double muon_lr, double adam_lr) const {
  const at::Tensor singular = singular_values();
  const Variants variants = AllVariants::chosen_by(context_.settings.muon);
  std::vector<ParameterHealth> all;
  std::int64_t next_matrix = 0;
  for (int index = 0; const Parameter& parameter : context_.parameters) {
    const std::int64_t count = std::ssize(parameter.matrix_rows);
    const at::Tensor ranges =
        singular.narrow(0, std::exchange(next_matrix, next_matrix + count), count);
    const int tensor = index++;
    if (!active[tensor]) continue;
    const auto rms = [&](int column) {
      return mean_square_root(
          exact_sum::value(squares_[tensor][column].const_data_ptr<std::int64_t>()), parameter);
    };
    ParameterHealth& health = all.emplace_back(
        ParameterHealth{tensor, mean_square_root(gradient_squares[tensor], parameter), rms(0),
                        rms(1), adam_lr * parameter.lr_scale});
    if (count == 0) continue;

    double rates = 0;
    for (std::int64_t i = 0; i < count; ++i) {
      const std::optional<double> damping = damping_of(variants, context_.state.shared[tensor], i);
      if (damping) health.damping = health.damping.value_or(0) + *damping;
      rates += muon_lr * update_scale(context_.settings.muon, parameter, parameter.matrix_rows[i]) *
               damping.value_or(1);
    }
    health.effective_lr = parameter.lr_scale * rates / static_cast<double>(count);
    if (health.damping) *health.damping /= static_cast<double>(count);
    health.singular_values = {ranges.min().item<double>(), ranges.max().item<double>()};
  }
  return all;
}

}  // namespace muond
