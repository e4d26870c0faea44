#include "models/lane_runner.h"

namespace muond {

LaneRunner::LaneRunner(Lanes lanes, const Workload& workload, std::span<const at::Tensor> weights,
                       Session& session, const Communicator& comm)
    : workload_(workload),
      weights_(weights),
      session_(session),
      comm_(comm),
      lanes_(lanes.count),
      micro_batches_(lanes.micro_batches),
      sharded_(session.plan().settings.residence.sharded_weights),
      stages_(workload.stages()),
      first_stage_(weights.size()) {
  for (int stage = static_cast<int>(stages_.size()) - 1; stage >= 0; --stage) {
    for (const int parameter : stages_[stage]) first_stage_[parameter] = stage;
  }
}

LaneRunner::Bytes LaneRunner::bytes(const Workload& workload, const SessionPlan& plan,
                                    at::ScalarType weight_type, bool measures) {
  const std::vector<Parameter>& parameters = plan.parameters;
  const auto elements = [&](const Parameter& p) { return p.rows * p.cols; };
  const auto trained = [&](const Parameter& p) {
    return p.route == Route::kFrozen ? 0 : elements(p);
  };
  std::int64_t weights = 0;
  std::int64_t gradients = 0;
  std::int64_t stage_gradients = 0;
  for (std::int64_t before = 0; const std::vector<int>& stage : workload.stages()) {
    std::int64_t own = 0;
    std::int64_t own_trained = 0;
    for (const int index : stage) {
      own += elements(parameters[index]);
      own_trained += trained(parameters[index]);
    }
    weights = std::max(weights, std::exchange(before, own) + own);
    stage_gradients = std::max(stage_gradients, own_trained);
  }
  const bool sharded = plan.settings.residence.sharded_weights;
  if (!sharded) weights = 0;
  for (const Parameter& parameter : parameters) {
    if (!sharded) weights += elements(parameter);
    // A tied tensor's gradient waits from the head to the embedding.
    if (!sharded || !parameter.spec.aliases.empty()) gradients += trained(parameter);
  }
  return {weights * static_cast<std::int64_t>(c10::elementSize(weight_type)),
          gradients * kFloatBytes,
          stage_gradients * kFloatBytes +
              workload.activation_bytes(weight_type, plan.settings.hardware == NsHardware::kGpu,
                                        measures)};
}

std::vector<Pass::Figures> LaneRunner::train(std::int64_t first_micro_batch, bool is_measured) {
  std::vector<Pass::Figures> figures;
  for (int first = 0; first < lanes_; first += comm_.world_size()) {
    const int lanes = std::min(comm_.world_size(), lanes_ - first);
    std::vector<at::Tensor> sums(weights_.size());
    if (comm_.rank() >= lanes) {
      forward(nullptr, true);
      backward(nullptr, sums, lanes);
    }
    for (int index = first + comm_.rank(); comm_.rank() < lanes && index < micro_batches_;
         index += lanes_) {
      const std::unique_ptr<Pass> pass =
          workload_.training_pass(first_micro_batch + index, weights_, is_measured);
      forward(pass.get(), true);
      figures.push_back(pass->figures());
      backward(pass.get(), sums, lanes);
    }
    if (!sharded_) session_.add_round(sums, lanes);
  }
  session_.hold_weights({}, {});
  return figures;
}

Pass::Figures LaneRunner::validate(std::int64_t index) {
  const std::unique_ptr<Pass> pass =
      index < workload_.validation_batches() ? workload_.validation_pass(index, weights_) : nullptr;
  forward(pass.get(), false);
  session_.hold_weights({}, {});
  return pass ? pass->figures() : Pass::Figures();
}

void LaneRunner::forward(Pass* pass, bool backward_follows) {
  const auto count = static_cast<int>(stages_.size());
  for (int stage = 0; stage < count; ++stage) {
    // After the last stage comes the backward pass, which needs the stage before it.
    const int next =
        stage + 1 < count ? stage + 1 : std::max(0, backward_follows ? stage - 1 : stage);
    session_.hold_weights(stages_[stage], stages_[next]);
    if (pass != nullptr) pass->forward(stage);
  }
}

void LaneRunner::backward(Pass* pass, std::vector<at::Tensor>& sums, int lanes) {
  for (int stage = static_cast<int>(stages_.size()) - 1; stage >= 0; --stage) {
    const std::vector<int>& parameters = stages_[stage];
    session_.hold_weights(parameters, stages_[std::max(0, stage - 1)]);
    if (pass != nullptr) {
      for (std::size_t i = 0; const at::Tensor& gradient : pass->backward(stage)) {
        at::Tensor& sum = sums[parameters[i++]];
        if (gradient.defined()) sum = sum.defined() ? sum.add_(gradient) : gradient.to(at::kFloat);
      }
    }
    if (!sharded_) continue;
    std::vector<bool> whole(sums.size());
    for (const int parameter : parameters) whole[parameter] = first_stage_[parameter] == stage;
    session_.add_round(sums, lanes, whole);
    for (const int parameter : parameters) {
      if (whole[parameter]) sums[parameter].reset();
    }
  }
}

}  // namespace muond
