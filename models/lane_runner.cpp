#include "models/lane_runner.h"

#include <bit>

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

// Lanes take a step's micro-batches in turn, so lane 0 has the most.
int micro_batches_of(int lane, const LaneSchedule& schedule, int micro_batches) {
  return (micro_batches - lane + schedule.lanes() - 1) / schedule.lanes();
}

}  // namespace

// Makes the same collective calls on every rank, whatever its model announces.
class LaneRunner::Walk final : public Pass, ExpertGroup {
 public:
  // By place in the group: the sums of that rank's lane.
  using GroupSums = std::vector<std::vector<at::Tensor>>;

  // Only a pass with sums goes back, and only the last pass of a lane `hands_over` them.
  Walk(const LaneRunner& runner, GroupSums* all_sums, bool hands_over)
      : runner_(runner),
        neighbours_(runner.comm_,
                    runner.comm_.rank() - runner.comm_.rank() % places().group_ranks(), 1,
                    places().group_ranks()),
        all_sums_(all_sums),
        stages_(static_cast<int>(runner.stages_.size())),
        end_(all_sums != nullptr ? 2 * stages_ : stages_),
        handed_(hands_over ? 0 : runner.buckets_.size()),
        is_finished_(runner.weights_.of_model().size()),
        given_(places().group_ranks()) {
    weights = runner.weights_.of_model();
    is_joined = runner.weights_.is_joined();
    sums = sums_of(neighbours_.rank());
    if (places().group_ranks() > 1) group = this;
  }

  // Lets `work` take the pass. If that leaves it unused, the rank still serves its group.
  void run(const std::function<void(Pass&)>& work) {
    forward(0);
    work(*this);
    if (group != nullptr && stop_ == 0) runner_.workload_.serve_experts(*this);
    go_to(end_);
    hand_over(runner_.buckets_.size());
  }

  void forward(int stage) override { go_to(stage); }
  void backward(int stage) override { go_to(2 * stages_ - 1 - stage); }

  void finish_gradient(int parameter) override {
    if (stages_ > 1) return;
    is_finished_[parameter] = true;
    const auto is_finished = [&](int index) -> bool { return is_finished_[index]; };
    while (handed_ < runner_.buckets_.size() &&
           std::ranges::all_of(runner_.buckets_[handed_], is_finished))
      hand_over(handed_ + 1);
  }

 private:
  [[nodiscard]] const ExpertPlaces& places() const override { return runner_.places_; }
  [[nodiscard]] Communicator& comm() override { return neighbours_; }
  [[nodiscard]] std::span<at::Tensor> sums_of(int place) override {
    return all_sums_ != nullptr ? std::span((*all_sums_)[place]) : std::span<at::Tensor>();
  }

  // The lanes' gradients join the tree one by one, so a rank never holds those of all at once.
  void finish_sums(int place) override {
    if (handed_ == runner_.buckets_.size() || std::exchange(given_[place], handed_ + 1) > handed_)
      return;
    std::vector<int> experts = runner_.buckets_[handed_];
    std::erase_if(experts, [&](int index) { return places().place_of(index) < 0; });
    give(sums_of(place), experts,
         [&] { runner_.session_.give_expert_lane(sums_of(place), experts, place); });
  }

  void give(std::span<at::Tensor> lane, std::span<const int> parameters,
            const std::function<void()>& to_session) const {
    for (const int index : parameters) runner_.weights_.reorder_gradient(index, lane[index]);
    to_session();
    for (const int index : parameters) lane[index].reset();
  }

  // The stops are the stages, and then the stages in reverse.
  [[nodiscard]] int stage_at(int stop) const {
    return stop < stages_ ? stop : 2 * stages_ - 1 - stop;
  }

  void go_to(int stop) {
    TORCH_CHECK(stop >= stop_, "a model came back to a stage that it had left");
    while (stop_ < stop) {
      if (stop_ >= stages_) hand_over(stop_ - stages_ + 1);
      if (++stop_ == end_) return;
      // The last stage takes two stops in a row, so the one to gather meanwhile is further on.
      const int next = std::min(end_ - 1, stop_ + (stop_ == stages_ - 1 ? 2 : 1));
      runner_.session_.hold_weights(runner_.stages_[stage_at(stop_)],
                                    runner_.stages_[stage_at(next)]);
      runner_.weights_.show(runner_.stages_[stage_at(stop_)]);
    }
  }

  // Hands gradients over until this many buckets have gone.
  void hand_over(std::size_t buckets) {
    for (; handed_ < buckets; ++handed_) {
      for (int place = 0; group != nullptr && place < neighbours_.world_size(); ++place)
        finish_sums(place);
      const std::vector<int>& bucket = runner_.buckets_[handed_];
      give(sums, bucket, [&] { runner_.session_.give_round(sums, bucket); });
    }
  }

  const LaneRunner& runner_;
  SomeRanks neighbours_;
  GroupSums* all_sums_;
  int stages_;
  int end_;
  int stop_ = -1;
  std::size_t handed_;
  std::vector<bool> is_finished_;
  // By place in the group: the buckets whose experts have had that lane.
  std::vector<std::size_t> given_;
};

LaneRunner::LaneRunner(int micro_batches, const Workload& workload, ModelWeights& weights,
                       Session& session, Communicator& comm)
    : workload_(workload),
      weights_(weights),
      session_(session),
      comm_(comm),
      places_(session.plan().settings.memory.experts),
      schedule_(session.plan().reduction.schedule),
      micro_batches_(micro_batches),
      stages_(session.plan().settings.stages),
      buckets_(buckets_of(session.plan())) {}

LaneRunner::Bytes LaneRunner::bytes(const Workload& workload, const SessionPlan& plan, int rank,
                                    int micro_batches, at::ScalarType weight_type, bool measures) {
  const std::vector<Parameter>& parameters = plan.parameters;
  const ExpertPlaces& places = plan.settings.memory.experts;
  const bool has_one_stage = plan.settings.stages.size() == 1;
  const bool keeps_all = has_one_stage || micro_batches > plan.reduction.schedule.lanes();
  // The model reads a reordered weight from a copy.
  const auto elements = [&](int index) {
    const Parameter& p = parameters[index];
    return places.holds(rank, index) ? p.rows * p.cols * (p.order.moves_elements() ? 2 : 1) : 0;
  };
  // An expert has a sum for each lane of the group, or else those that are not yet joined.
  const auto group = static_cast<unsigned>(places.group_ranks());
  const std::int64_t expert_sums = keeps_all ? group : std::bit_width(group - 1);
  const auto trained = [&](int index) {
    const Parameter& p = parameters[index];
    if (p.route == Route::kFrozen || !places.holds(rank, index)) return std::int64_t{0};
    return p.rows * p.cols * (places.place_of(index) < 0 ? 1 : expert_sums);
  };
  std::int64_t weights = 0;
  std::int64_t gradients = 0;
  std::int64_t stage_gradients = 0;
  for (std::int64_t before = 0; const std::vector<int>& stage : workload.stages()) {
    std::int64_t own_weights = 0;
    std::int64_t own_trained = 0;
    for (const int index : stage) {
      own_weights += elements(index);
      own_trained += trained(index);
    }
    weights = std::max(weights, std::exchange(before, own_weights) + own_weights);
    stage_gradients = std::max(stage_gradients, own_trained);
  }
  const bool sharded = plan.settings.memory.has_sharded_weights();
  if (!sharded) weights = 0;
  if (!keeps_all) gradients = stage_gradients;
  for (int index = 0; index < std::ssize(parameters); ++index) {
    if (!sharded) weights += elements(index);
    // A tied tensor's gradient waits from the head to the embedding.
    if (keeps_all || !parameters[index].spec.aliases.empty()) gradients += trained(index);
  }
  return {weights * static_cast<std::int64_t>(c10::elementSize(weight_type)),
          gradients * kFloatBytes,
          (has_one_stage ? stage_gradients * kFloatBytes : 0) +
              workload.activation_bytes(weight_type, plan.settings.hardware == NsHardware::kGpu,
                                        measures)};
}

Traffic LaneRunner::traffic(const Workload& workload, const SessionPlan& plan, int micro_batches,
                            at::ScalarType weight_type) {
  Traffic traffic(plan.shards.hosts);
  const ExpertPlaces& places = plan.settings.memory.experts;
  const int group = places.group_ranks();
  const LaneSchedule& schedule = plan.reduction.schedule;
  const auto routed =
      workload.routed_elements() * static_cast<std::int64_t>(c10::elementSize(weight_type));
  for (int rank = 0; group > 1 && rank < plan.shards.world_size; ++rank) {
    std::int64_t passes = 0;
    for (int round = 0; const std::optional<int> lane = schedule.lane_of(rank, round); ++round)
      passes += micro_batches_of(*lane, schedule, micro_batches);
    for (int place = 0; place < group; ++place) {
      const std::int64_t bytes =
          passes * routed * (places.first_at(place + 1) - places.first_at(place)) / places.count();
      traffic.add(rank, rank - rank % group + place, bytes);
      traffic.add(rank - rank % group + place, rank, bytes);
    }
  }
  return traffic;
}

std::vector<PassResult> LaneRunner::train(std::int64_t first_micro_batch, const StepState& step) {
  std::vector<PassResult> results;
  // A rank without a micro-batch still walks, for the others' sake.
  const int turns = micro_batches_of(0, schedule_, micro_batches_);
  for (int round = 0; round < schedule_.rounds(); ++round) {
    Walk::GroupSums sums(places_.group_ranks(),
                         std::vector<at::Tensor>(weights_.of_model().size()));
    const std::optional<int> lane = schedule_.lane_of(comm_.rank(), round);
    const int own = lane ? micro_batches_of(*lane, schedule_, micro_batches_) : 0;
    const int walks = places_.group_ranks() > 1 ? turns : std::max(1, own);
    for (int turn = 0; turn < walks; ++turn) {
      Walk walk(*this, &sums, /*hands_over=*/turn + 1 == walks);
      walk.index = first_micro_batch + lane.value_or(0) + std::int64_t{turn} * schedule_.lanes();
      walk.step = step;
      walk.run([&](Pass& pass) {
        if (turn < own) results.emplace_back(workload_.train(pass)).index = pass.index;
      });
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
  Walk walk(*this, /*all_sums=*/nullptr, /*hands_over=*/false);
  walk.index = index;
  walk.step = step;
  walk.run(work);
  session_.hold_weights({}, {});
  weights_.show({});
  weights_.outdate();
}

}  // namespace muond
