#pragma once

#include <span>
#include <vector>

#include "core/comm/communicator.h"
#include "core/sharding/shard_plan.h"
#include "core/sharding/step_rows.h"

namespace muond {

// Sends each lane's gradient to the ranks that own its rows, which add the lanes in lane order. The
// sum is therefore the same on any number of ranks. `plan` and `comm` outlive the reducer.
class GradientReducer final : public GradientRows {
 public:
  GradientReducer(const ShardPlan& plan, Communicator& comm, at::Device device);

  // What a reducer holds in a step of this many rounds: its sums and its inbox.
  [[nodiscard]] static ByRank bytes(const ShardPlan& plan, int rounds);

  // Starts a step's sum.
  void reset() override;

  // Collective. Adds the next `lanes` lanes, which ran on ranks 0 to `lanes` - 1, for the `chosen`
  // tensors. Those ranks pass one FP32 gradient per tensor, undefined where the lane has none, and
  // leave them unchanged until `reset`; the others pass nothing.
  void add_round(std::span<const at::Tensor> gradients, int lanes, const std::vector<bool>& chosen);

  // The sum so far.
  [[nodiscard]] const at::Tensor& gradient(int piece) const override { return sums_[piece]; }
  [[nodiscard]] const std::vector<std::int64_t>& present() const override { return present_; }

 private:
  struct Slot {
    int piece;
    // For an own piece, where each other rank's copy arrives, by rank.
    std::vector<at::Tensor> copies;
  };

  [[nodiscard]] at::Tensor rows_of(const Piece& piece, std::span<const at::Tensor> flat) const;
  void add_alone(std::span<const Slot* const> slots, std::span<const at::Tensor> flat);
  void reduce(std::span<const Slot* const> slots, std::span<const at::Tensor> flat, int lanes);

  const ShardPlan& plan_;
  Communicator& comm_;
  at::TensorOptions options_;
  std::vector<at::Tensor> sums_;
  std::vector<std::vector<Slot>> waves_;
  std::vector<std::int64_t> present_;
  // By tensor, since `reset`.
  std::vector<int> rounds_;
};

}  // namespace muond
