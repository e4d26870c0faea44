#pragma once

#include <deque>
#include <span>
#include <vector>

#include "core/comm/exchange.h"
#include "core/sharding/partial_sums.h"
#include "core/sharding/shard_plan.h"
#include "core/sharding/step_rows.h"

namespace muond {

struct Reduction {
  LaneSchedule schedule;
  // The type of every node of the tree, the lanes too: FP32 or BF16.
  at::ScalarType type = at::kFloat;
  // About how many elements a rank may have on their way within its host, and again between hosts.
  std::int64_t window = 0;
};

// Adds the lanes over the tree of lane_tree.h: on the rank, then within the host, then on the rows'
// owner. The transfers go on while the caller computes. Its arguments outlive it.
class GradientReducer final : public GradientRows {
 public:
  GradientReducer(const ShardPlan& plan, const Reduction& reduction, Communicator& comm,
                  at::Device device);

  struct Bytes {
    // During the passes: the sums of lanes that have ended, and what is arriving.
    std::int64_t kept = 0;
    std::int64_t arriving = 0;
    // During the update.
    std::int64_t result = 0;
  };
  // By rank. It also adds a step's transfers to `traffic`.
  [[nodiscard]] static std::vector<Bytes> costs(const ShardPlan& plan, const Reduction& reduction,
                                                Traffic& traffic);

  // Starts a step's sum.
  void reset() override;

  // Collective. Adds the next round of these `tensors`, which have all had the same number. A rank
  // with a lane in that round passes one FP32 gradient per tensor of the plan, undefined where the
  // lane has none. It leaves them unchanged until `reset`, or with `gives_up` no longer uses them.
  void add_round(std::span<const at::Tensor> gradients, std::span<const int> tensors,
                 bool gives_up);
  // Collective, after each tensor's last round. Waits for the sums.
  void finish();

  [[nodiscard]] const at::Tensor& gradient(int piece) const override { return sums_[piece]; }
  [[nodiscard]] const std::vector<std::int64_t>& present() const override { return present_; }

 private:
  // Pieces that travel together.
  struct Wave {
    int round = 0;
    std::vector<int> pieces;
    // The most that it puts on one rank, in elements. All ranks know it.
    std::int64_t size = 0;
    Exchange exchange;
    // In the order of `pieces`: what this rank has for each, once the exchange has finished.
    std::vector<std::vector<Term>> terms;
  };

  void add_lane(std::span<const at::Tensor> gradients, std::span<const int> tensors, int lane,
                bool gives_up);
  [[nodiscard]] std::vector<Wave> cut_into_waves(std::span<const int> tensors, int round) const;
  void expect(Wave& wave, int peer, std::span<const LaneRange> nodes, int piece) const;
  // `own` is by tensor.
  void send_within_host(Wave wave, const std::map<int, std::vector<Term>>& own_terms);
  // Each of these two takes the oldest wave of its queue.
  void send_to_owners();
  void settle();
  void add_arrivals(Wave& wave);
  [[nodiscard]] bool is_crowded(const std::deque<Wave>& waves) const;

  const ShardPlan& plan_;
  const Reduction& reduction_;
  Communicator& comm_;
  at::TensorOptions options_;
  // By tensor: the sums of this rank's own lanes.
  std::vector<PartialSums> own_;
  // By piece: the sums that it holds as a gateway or an owner, and the step's result.
  std::vector<PartialSums> host_sums_;
  std::vector<at::Tensor> sums_;
  std::deque<Wave> within_host_;
  std::deque<Wave> between_hosts_;
  // By tensor, since `reset`.
  std::vector<std::int64_t> present_;
  std::vector<int> rounds_;
};

}  // namespace muond
