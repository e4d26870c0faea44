#include "core/optim/optimizer_step.h"

#include <ATen/ops/constant_pad_nd.h>
#include <c10/core/DeviceGuard.h>

#include "core/base/require.h"
#include "core/optim/gradient_norm.h"

namespace muond {

OptimizerStep::OptimizerStep(const StepContext& context, const Options& options)
    : context_(context),
      overlaps_(options.overlaps),
      adam_(context),
      muon_(context, options.hardware, options.overlaps, options.mirrors) {
  if (options.average_decay) average_.emplace(context, *options.average_decay);
}

StepReport OptimizerStep::run(const Rates& rates, const StepExtras& extras) {
  const c10::DeviceGuard on_device(context_.device);
  const std::vector<bool> active = find_active();
  // The host learns only at the end whether the gradient is finite. If it is not, the ops that
  // would change the state do nothing.
  const GradientNorm norm(
      context_, extras.gradient_squares.defined() ? extras.gradient_squares : total_squares(),
      extras.gradient_divisor);
  const GradientScale* scale = norm.on_device();
  std::optional<StepProbe> probe;
  if (extras.measure) probe.emplace(context_, scale);

  count_updates(active, 1);
  adam_.run(active, rates.adam, scale);
  const auto applied = [&](std::span<const int> pieces) { publish_early(pieces, active, extras); };
  applied(adam_.pieces());
  const at::Tensor flags = muon_.run(active, rates.muon, scale, probe ? &*probe : nullptr, applied);
  context_.gradients.reset();
  scale_rows(extras.row_factors, active, scale);
  context_.weights.publish(active);
  if (average_) average_->update(scale);
  if (probe) probe->see_masters();
  if (extras.while_device_works) extras.while_device_works();

  std::vector<int> collapsed = wait_for_collapsed(flags);
  muon_.finish();
  StepReport report{.grad_norm = norm.scale().norm, .clip_factor = norm.scale().clip_factor};
  if (!norm.scale().is_finite) {
    count_updates(active, -1);
    for (int index = 0; index < std::ssize(active); ++index) {
      if (!is_finite(norm.squares()[index], report.clip_factor)) report.non_finite.push_back(index);
    }
    return report;
  }
  report.collapsed = std::move(collapsed);
  if (probe) report.health = probe->finish(active, norm.squares(), rates.muon, rates.adam);
  return report;
}

std::vector<bool> OptimizerStep::find_active() const {
  const std::vector<std::int64_t> ranks = sum(context_.host, context_.gradients.present());
  return {ranks.begin(), ranks.end()};
}

at::Tensor OptimizerStep::total_squares() const {
  at::Tensor sums = gradient_squares(context_);
  context_.comm.sum_in_place(sums);
  return sums;
}

void OptimizerStep::count_updates(const std::vector<bool>& active, int more) const {
  for (std::size_t index = 0; index < active.size(); ++index)
    context_.state.shared[index].updates += active[index] ? more : 0;
}

void OptimizerStep::publish_early(std::span<const int> pieces, const std::vector<bool>& active,
                                  const StepExtras& extras) const {
  if (!overlaps_) return;
  std::vector<int> done(pieces.begin(), pieces.end());
  std::erase_if(done, [&](int piece) {
    const int tensor = context_.plan.pieces[piece].tensor;
    return !active[tensor] || extras.row_factors.contains(tensor);
  });
  context_.weights.publish_early(done);
}

void OptimizerStep::scale_rows(const std::map<int, at::Tensor>& factors,
                               const std::vector<bool>& active, const GradientScale* scale) const {
  std::vector<RowFactorOp> ops;
  for (int index = 0; index < std::ssize(context_.plan.pieces); ++index) {
    const Piece& piece = context_.plan.pieces[index];
    const auto found = factors.find(piece.tensor);
    if (piece.rank != context_.comm.rank() || found == factors.end() || !active[piece.tensor])
      continue;
    const at::Tensor& master = context_.state.pieces[index][kMaster];
    ops.push_back({master.numel(), master.size(1), master.data_ptr<float>(),
                   elements_of(context_.weights.rows(index)),
                   found->second.const_data_ptr<float>() + piece.first_row, scale});
  }
  context_.kernels.run(ops);
}

std::vector<int> OptimizerStep::wait_for_collapsed(const at::Tensor& flags) const {
  // A model may have no matrix, and the sum of an empty tensor waits for nothing.
  at::Tensor totals = context_.comm.sum(at::constant_pad_nd(flags, {0, 1}));
  if (context_.replicas != nullptr) totals = context_.replicas->sum(totals);
  std::vector<int> collapsed;
  const auto* total = totals.const_data_ptr<std::int64_t>();
  for (const Matrix& matrix : context_.plan.matrices) {
    if (*total++ != 0 && (collapsed.empty() || collapsed.back() != matrix.tensor))
      collapsed.push_back(matrix.tensor);
  }
  for (std::int64_t index = 0; index < flags.numel() - std::ssize(context_.plan.matrices);
       ++index) {
    const int tensor = context_.plan.matrices[index].tensor;
    if (total[index] != 0)
      require(false, context_.parameters[tensor].spec.name, " ", muon_.refusal());
  }
  return collapsed;
}

}  // namespace muond
