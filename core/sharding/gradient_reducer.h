#pragma once

#include <deque>
#include <span>
#include <vector>

#include "core/comm/exchange.h"
#include "core/sharding/partial_sums.h"
#include "core/sharding/shard_plan.h"

namespace muond {

struct Reduction {
  [[nodiscard]] SumScope keeper() const { return schedule.keeper(width); }
  // The nodes that leave a rank or a host of the plan after a round.
  [[nodiscard]] std::vector<LaneRange> from_rank(int rank, int round) const {
    return schedule.leaving({rank * width, (rank + 1) * width}, round, keeper() == SumScope::kRank);
  }
  [[nodiscard]] std::vector<LaneRange> from_host(const Hosts& hosts, int host, int round) const {
    return schedule.leaving({hosts.first(host) * width, hosts.end(host) * width}, round,
                            keeper() != SumScope::kAll);
  }

  LaneSchedule schedule;
  // The type of every node of the tree, the lanes too: FP32 or BF16.
  at::ScalarType type = at::kFloat;
  // About how many elements a rank may have on their way within its host, and again between hosts.
  std::int64_t window = 0;
  // Each rank of the plan has the gradients of this many of the schedule's, as an expert's holder
  // does.
  int width = 1;
};

// Adds the lanes over the tree of lane_tree.h: on the rank, then within the host, then on the rows'
// owner. The transfers go on while the caller computes. Its arguments outlive it.
class GradientReducer {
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
  void reset();

  // Adds one of this rank's lanes of the round, with an FP32 gradient for each of `tensors`,
  // undefined where the lane has none. The caller leaves them unchanged until `reset`, or with
  // `gives_up` no longer uses them.
  void add_lane(std::span<const int> tensors, std::span<const at::Tensor> gradients, int lane,
                bool gives_up);
  // Collective. Ends the next round of these `tensors`, which have all had the same number.
  void end_round(std::span<const int> tensors);
  // The round that a tensor is in.
  [[nodiscard]] int round_of(int tensor) const { return rounds_[tensor]; }
  // Collective, after each tensor's last round. Waits for the sums.
  void finish();

  // Of one of this rank's trainable pieces: flat and FP32.
  [[nodiscard]] const at::Tensor& gradient(int piece) const { return sums_[piece]; }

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
  std::vector<int> rounds_;
};

}  // namespace muond
