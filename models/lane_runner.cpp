#include "models/lane_runner.h"

namespace muond {

LaneRunner::LaneRunner(const v1::Job& job, const Workload& workload,
                       std::span<const at::Tensor> weights, ShardedOptimizer& optimizer,
                       const Communicator& comm)
    : workload_(workload),
      weights_(weights),
      optimizer_(optimizer),
      comm_(comm),
      lanes_(lanes_of(job.training(), job.has_data())),
      micro_batches_(micro_batches_of(job.training(), job.has_data())),
      sharded_(job.resources().weights() == "sharded"),
      stages_(workload.stages()),
      first_stage_(weights.size()) {
  for (int stage = static_cast<int>(stages_.size()) - 1; stage >= 0; --stage) {
    for (const int parameter : stages_[stage]) first_stage_[parameter] = stage;
  }
}

std::vector<Pass::Figures> LaneRunner::train(std::int64_t first_micro_batch, bool measure_logits) {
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
          workload_.training_pass(first_micro_batch + index, weights_, measure_logits);
      forward(pass.get(), true);
      figures.push_back(pass->figures());
      backward(pass.get(), sums, lanes);
    }
    if (!sharded_) optimizer_.add_round(sums, lanes);
  }
  optimizer_.hold_weights({}, {});
  return figures;
}

double LaneRunner::validate(std::int64_t index) {
  const std::unique_ptr<Pass> pass =
      index < workload_.validation_batches() ? workload_.validation_pass(index, weights_) : nullptr;
  forward(pass.get(), false);
  optimizer_.hold_weights({}, {});
  return pass ? pass->figures().loss.item<double>() : 0;
}

void LaneRunner::forward(Pass* pass, bool backward_follows) {
  const auto count = static_cast<int>(stages_.size());
  for (int stage = 0; stage < count; ++stage) {
    // From the last stage the way leads back.
    const int next =
        stage + 1 < count ? stage + 1 : std::max(0, backward_follows ? stage - 1 : stage);
    optimizer_.hold_weights(stages_[stage], stages_[next]);
    if (pass != nullptr) pass->forward(stage);
  }
}

void LaneRunner::backward(Pass* pass, std::vector<at::Tensor>& sums, int lanes) {
  for (int stage = static_cast<int>(stages_.size()) - 1; stage >= 0; --stage) {
    const std::vector<int>& parameters = stages_[stage];
    optimizer_.hold_weights(parameters, stages_[std::max(0, stage - 1)]);
    if (pass != nullptr) {
      for (std::size_t i = 0; const at::Tensor& gradient : pass->backward(stage)) {
        at::Tensor& sum = sums[parameters[i++]];
        if (gradient.defined()) sum = sum.defined() ? sum.add_(gradient) : gradient.to(at::kFloat);
      }
    }
    if (!sharded_) continue;
    std::vector<bool> whole(sums.size());
    for (const int parameter : parameters) whole[parameter] = first_stage_[parameter] == stage;
    optimizer_.add_round(sums, lanes, whole);
    for (const int parameter : parameters) {
      if (whole[parameter]) sums[parameter].reset();
    }
  }
}

}  // namespace muond
