#include "core/optim/adam_update.h"

#include <cmath>

#include "core/optim/conventions.h"

namespace muond {

AdamUpdate::AdamUpdate(const StepContext& context) : context_(context) {
  for (int index = 0; index < std::ssize(context.plan.pieces); ++index) {
    if (context.plan.pieces[index].matrix < 0) pieces_.push_back(index);
  }
}

void AdamUpdate::run(const std::vector<bool>& active, double group_lr,
                     const GradientScale* scale) const {
  const AdamSettings& adam = context_.settings.adam;
  std::vector<AdamOp> ops;
  for (const int index : pieces_) {
    const Piece& piece = context_.plan.pieces[index];
    if (piece.rank != context_.comm.rank() || !active[piece.tensor]) continue;
    const Parameter& parameter = context_.parameters[piece.tensor];
    const double lr = group_lr * parameter.lr_scale;
    const double beta1 = parameter.momentum.value_or(adam.beta1);
    const double beta2 = parameter.beta2.value_or(adam.beta2);
    PieceState& state = context_.state.pieces[index];
    const auto updates = static_cast<double>(context_.state.shared[piece.tensor].updates);
    ops.push_back({
        .count = state[kMaster].numel(),
        .gradient = context_.gradients.gradient(index).const_data_ptr<float>(),
        .mean = state[kMomentum].data_ptr<float>(),
        .variance = state[kVariance].data_ptr<float>(),
        .master = state[kMaster].data_ptr<float>(),
        .weight = elements_of(context_.weights.rows(index)),
        .scale = scale,
        .beta1 = static_cast<float>(beta1),
        .beta2 = static_cast<float>(beta2),
        .one_less_beta1 = static_cast<float>(1 - beta1),
        .one_less_beta2 = static_cast<float>(1 - beta2),
        .step_size = static_cast<float>(lr / (1 - std::pow(beta1, updates))),
        .root_correction = static_cast<float>(std::sqrt(1 - std::pow(beta2, updates))),
        .eps = static_cast<float>(parameter.eps.value_or(adam.eps)),
        .retained = static_cast<float>(1 - lr * weight_decay_of(parameter, context_.settings)),
        .cautious = context_.settings.cautious_weight_decay,
        .cautious_by_sign = conventions_of(context_.settings.dialect).cautious_compares_signs,
    });
  }
  context_.kernels.run(ops);
}

}  // namespace muond
