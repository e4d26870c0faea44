#pragma once

#include <span>
#include <vector>

#include "worker/comm/communicator.h"
#include "worker/sharding/shard_plan.h"

namespace muond {

// Sends each lane's gradient to the ranks that own its rows, which add the lanes in lane order. The
// sum is therefore the same on any number of ranks. `plan` and `comm` outlive the reducer.
class GradientReducer {
 public:
  GradientReducer(const ShardPlan& plan, Communicator& comm, at::Device device);

  // Starts a step's sum.
  void reset();

  // Collective. Adds the next `lanes` lanes, which ran on ranks 0 to `lanes` - 1. Those ranks pass
  // one FP32 gradient per tensor, undefined where the lane has none; the others pass nothing.
  void add_round(std::span<const at::Tensor> gradients, int lanes);

  // The sum so far for one of this rank's trainable pieces, flat.
  [[nodiscard]] const at::Tensor& gradient(int piece) const { return sums_[piece]; }

  // By tensor: 1 if a lane of this rank has had a gradient since `reset`.
  [[nodiscard]] const std::vector<std::int64_t>& present() const { return present_; }

 private:
  struct Slot {
    int piece;
    // For an own piece, where each other rank's copy arrives, by rank.
    std::vector<at::Tensor> copies;
  };

  void reduce_wave(const std::vector<Slot>& wave, std::span<const at::Tensor> flat, int lanes);

  const ShardPlan& plan_;
  Communicator& comm_;
  at::Device device_;
  std::vector<at::Tensor> sums_;
  std::vector<std::vector<Slot>> waves_;
  std::vector<std::int64_t> present_;
  bool empty_ = true;
};

}  // namespace muond
