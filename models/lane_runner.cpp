#include "models/lane_runner.h"

namespace muond {

namespace {

// Autograd ends the gradients of most models in the reverse order of their parameters.
std::vector<std::vector<int>> buckets_of(const SessionPlan& plan) {
  if (plan.first_read.size() > 1) return {plan.first_read.rbegin(), plan.first_read.rend()};
  constexpr std::int64_t kBuckets = 16;
  std::int64_t all = 0;
  for (const Piece& piece : plan.shards.pieces) all += plan.shards.trained_elements(piece);
  std::vector<std::vector<int>> buckets(1);
  std::int64_t filled = 0;
  for (int index = static_cast<int>(plan.parameters.size()) - 1; index >= 0; --index) {
    const Parameter& parameter = plan.parameters[index];
    if (parameter.route == Route::kFrozen) continue;
    if (filled * kBuckets > all) {
      buckets.emplace_back();
      filled = 0;
    }
    buckets.back().push_back(index);
    filled += parameter.rows * parameter.cols;
  }
  return buckets;
}

}  // namespace

// Makes the same collective calls on every rank, whatever its model announces.
class LaneRunner::Walk final : public Pass {
 public:
  // Only the last pass of a lane `hands_over` its sums, and only one that `trains` goes back.
  Walk(const LaneRunner& runner, bool trains, bool hands_over)
      : runner_(runner),
        stages_(static_cast<int>(runner.stages_.size())),
        end_(trains ? 2 * stages_ : stages_),
        handed_(hands_over ? 0 : runner.buckets_.size()),
        is_finished_(runner.weights_.of_model().size()) {
    weights = runner.weights_.of_model();
  }

  void forward(int stage) override { go_to(stage); }
  void backward(int stage) override { go_to(2 * stages_ - 1 - stage); }
  void finish() {
    go_to(end_);
    hand_over(runner_.buckets_.size());
  }

  void finish_gradient(int parameter) override {
    if (stages_ > 1) return;
    is_finished_[parameter] = true;
    const auto is_finished = [&](int index) -> bool { return is_finished_[index]; };
    while (handed_ < runner_.buckets_.size() &&
           std::ranges::all_of(runner_.buckets_[handed_], is_finished))
      hand_over(handed_ + 1);
  }

 private:
  // The places are the stages, and then the stages in reverse.
  [[nodiscard]] int stage_at(int place) const {
    return place < stages_ ? place : 2 * stages_ - 1 - place;
  }

  void go_to(int place) {
    TORCH_CHECK(place >= place_, "a model came back to a stage that it had left");
    while (place_ < place) {
      if (place_ >= stages_) hand_over(place_ - stages_ + 1);
      if (++place_ == end_) return;
      // The last stage takes two places in a row, so the one to gather meanwhile is further on.
      const int next = std::min(end_ - 1, place_ + (place_ == stages_ - 1 ? 2 : 1));
      runner_.session_.hold_weights(runner_.stages_[stage_at(place_)],
                                    runner_.stages_[stage_at(next)]);
      runner_.weights_.show(runner_.stages_[stage_at(place_)]);
    }
  }

  // Hands gradients over until this many buckets have gone.
  void hand_over(std::size_t buckets) {
    for (; handed_ < buckets; ++handed_) {
      for (const int index : runner_.buckets_[handed_])
        runner_.weights_.reorder_gradient(index, sums[index]);
      runner_.session_.give_round(sums, runner_.buckets_[handed_]);
      for (const int index : runner_.buckets_[handed_]) sums[index].reset();
    }
  }

  const LaneRunner& runner_;
  int stages_;
  int end_;
  int place_ = -1;
  std::size_t handed_;
  std::vector<bool> is_finished_;
};

LaneRunner::LaneRunner(int micro_batches, const Workload& workload, ModelWeights& weights,
                       Session& session, const Communicator& comm)
    : workload_(workload),
      weights_(weights),
      session_(session),
      comm_(comm),
      schedule_(session.plan().reduction.schedule),
      micro_batches_(micro_batches),
      stages_(session.plan().settings.stages),
      buckets_(buckets_of(session.plan())) {}

LaneRunner::Bytes LaneRunner::bytes(const Workload& workload, const SessionPlan& plan,
                                    int micro_batches, at::ScalarType weight_type, bool measures) {
  const std::vector<Parameter>& parameters = plan.parameters;
  // The model reads a reordered weight from a copy.
  const auto elements = [&](const Parameter& p) {
    return p.rows * p.cols * (p.order.moves_elements() ? 2 : 1);
  };
  const auto trained = [&](const Parameter& p) {
    return p.route == Route::kFrozen ? 0 : p.rows * p.cols;
  };
  std::int64_t weights = 0;
  std::int64_t gradients = 0;
  std::int64_t stage_gradients = 0;
  for (std::int64_t before = 0; const std::vector<int>& stage : workload.stages()) {
    std::int64_t own_weights = 0;
    std::int64_t own_trained = 0;
    for (const int index : stage) {
      own_weights += elements(parameters[index]);
      own_trained += trained(parameters[index]);
    }
    weights = std::max(weights, std::exchange(before, own_weights) + own_weights);
    stage_gradients = std::max(stage_gradients, own_trained);
  }
  const bool sharded = plan.settings.memory.has_sharded_weights();
  const bool has_one_stage = plan.settings.stages.size() == 1;
  const bool keeps_all = has_one_stage || micro_batches > plan.reduction.schedule.lanes();
  if (!sharded) weights = 0;
  if (!keeps_all) gradients = stage_gradients;
  for (const Parameter& parameter : parameters) {
    if (!sharded) weights += elements(parameter);
    // A tied tensor's gradient waits from the head to the embedding.
    if (keeps_all || !parameter.spec.aliases.empty()) gradients += trained(parameter);
  }
  return {weights * static_cast<std::int64_t>(c10::elementSize(weight_type)),
          gradients * kFloatBytes,
          (has_one_stage ? stage_gradients * kFloatBytes : 0) +
              workload.activation_bytes(weight_type, plan.settings.hardware == NsHardware::kGpu,
                                        measures)};
}

std::vector<PassResult> LaneRunner::train(std::int64_t first_micro_batch, const StepState& step) {
  std::vector<PassResult> results;
  for (int round = 0; round < schedule_.rounds(); ++round) {
    std::vector<at::Tensor> sums(weights_.of_model().size());
    // A rank without a lane still walks once, for the others' sake.
    const std::optional<int> lane = schedule_.lane_of(comm_.rank(), round);
    const int end = lane ? micro_batches_ : 1;
    for (int index = lane.value_or(0); index < end; index += schedule_.lanes()) {
      Walk walk(*this, /*trains=*/true, /*hands_over=*/index + schedule_.lanes() >= end);
      walk.index = first_micro_batch + index;
      walk.step = step;
      walk.sums = sums;
      walk.forward(0);
      if (lane) results.emplace_back(workload_.train(walk)).index = walk.index;
      walk.finish();
    }
  }
  session_.hold_weights({}, {});
  weights_.show({});
  weights_.outdate();
  session_.finish_rounds();
  return results;
}

void LaneRunner::read_ahead(std::int64_t first_micro_batch) const {
  if (const std::optional<int> lane = schedule_.lane_of(comm_.rank(), 0))
    workload_.read_ahead(first_micro_batch + *lane);
}

PassResult LaneRunner::rehearse(std::int64_t micro_batch, const StepState& step) {
  PassResult results;
  go_forward(micro_batch, step, [&](Pass& pass) { results = workload_.train(pass); });
  return results;
}

PassResult LaneRunner::validate(std::int64_t index, const StepState& step) {
  PassResult results;
  go_forward(index, step, [&](Pass& pass) {
    if (index < workload_.validation_batches()) results = workload_.validate(pass);
  });
  return results;
}

void LaneRunner::go_forward(std::int64_t index, const StepState& step,
                            const std::function<void(Pass&)>& work) {
  Walk walk(*this, /*trains=*/false, /*hands_over=*/false);
  walk.index = index;
  walk.step = step;
  walk.forward(0);
  work(walk);
  walk.finish();
  session_.hold_weights({}, {});
  weights_.show({});
  weights_.outdate();
}

}  // namespace muond
