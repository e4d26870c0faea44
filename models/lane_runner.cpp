#include "models/lane_runner.h"

namespace muond {

// Makes the same collective calls on every rank, whichever stages its model announces.
class LaneRunner::Walk final : public Pass {
 public:
  // `lanes` run in this round; none in validation.
  Walk(const LaneRunner& runner, int lanes)
      : runner_(runner),
        lanes_(lanes),
        stages_(static_cast<int>(runner.stages_.size())),
        end_(lanes > 0 ? 2 * stages_ : stages_) {
    weights = runner.weights_;
  }

  void forward(int stage) override { go_to(stage); }
  void backward(int stage) override { go_to(2 * stages_ - 1 - stage); }
  void finish() { go_to(end_); }

 private:
  // The places are the stages, and then the stages in reverse.
  [[nodiscard]] int stage_at(int place) const {
    return place < stages_ ? place : 2 * stages_ - 1 - place;
  }

  void go_to(int place) {
    if (!runner_.sharded_) return;
    TORCH_CHECK(place >= place_, "a model came back to a stage that it had left");
    while (place_ < place) {
      if (place_ >= stages_) reduce(stage_at(place_));
      if (++place_ == end_) return;
      // The last stage takes two places in a row, so the one to gather meanwhile is further on.
      const int next = std::min(end_ - 1, place_ + (place_ == stages_ - 1 ? 2 : 1));
      runner_.session_.hold_weights(runner_.stages_[stage_at(place_)],
                                    runner_.stages_[stage_at(next)]);
    }
  }

  void reduce(int stage) const {
    const std::vector<int>& parameters = runner_.stages_[stage];
    std::vector<bool> whole(sums.size());
    for (const int index : parameters) whole[index] = runner_.first_stage_[index] == stage;
    runner_.session_.add_round(sums, lanes_, whole);
    for (const int index : parameters) {
      if (whole[index]) sums[index].reset();
    }
  }

  const LaneRunner& runner_;
  int lanes_;
  int stages_;
  int end_;
  int place_ = -1;
};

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
  // Replicated, a stage's gradients go straight into the lane's.
  return {weights * static_cast<std::int64_t>(c10::elementSize(weight_type)),
          gradients * kFloatBytes,
          (sharded || workload.stages().size() == 1 ? stage_gradients * kFloatBytes : 0) +
              workload.activation_bytes(weight_type, plan.settings.hardware == NsHardware::kGpu,
                                        measures)};
}

std::vector<Figures> LaneRunner::train(std::int64_t first_micro_batch, const StepState& step) {
  std::vector<Figures> figures;
  for (int first = 0; first < lanes_; first += comm_.world_size()) {
    const int lanes = std::min(comm_.world_size(), lanes_ - first);
    std::vector<at::Tensor> sums(weights_.size());
    // A rank without a lane still walks once, for the others' sake.
    const bool has_lane = comm_.rank() < lanes;
    for (int index = has_lane ? first + comm_.rank() : 0; index < (has_lane ? micro_batches_ : 1);
         index += lanes_) {
      Walk walk(*this, lanes);
      walk.index = first_micro_batch + index;
      walk.step = step;
      walk.sums = sums;
      walk.forward(0);
      if (has_lane) figures.emplace_back(workload_.train(walk)).index = walk.index;
      walk.finish();
    }
    if (!sharded_) session_.add_round(sums, lanes);
  }
  session_.hold_weights({}, {});
  return figures;
}

Figures LaneRunner::rehearse(std::int64_t micro_batch, const StepState& step) {
  return go_forward(comm_.rank() == 0 ? &Workload::train : nullptr, micro_batch, step);
}

Figures LaneRunner::validate(std::int64_t index, const StepState& step) {
  return go_forward(index < workload_.validation_batches() ? &Workload::validate : nullptr, index,
                    step);
}

Figures LaneRunner::go_forward(Figures (Workload::*run)(Pass&) const, std::int64_t index,
                               const StepState& step) {
  Walk walk(*this, 0);
  walk.index = index;
  walk.step = step;
  walk.forward(0);
  Figures figures = run != nullptr ? (workload_.*run)(walk) : Figures();
  figures.index = index;
  walk.finish();
  session_.hold_weights({}, {});
  return figures;
}

}  // namespace muond
