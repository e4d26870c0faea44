#pragma once

#include <span>

#include "core/comm/communicator.h"
#include "core/sharding/step_rows.h"
#include "core/sharding/trainer_layout.h"

namespace muond {

// One kind of tensor during a step, such as the weights or the momentum.
struct Spread {
  // By parameter: this rank's box, or undefined on all ranks.
  std::vector<at::Tensor> held;
  // By piece: the flat rows of this rank's pieces.
  std::vector<at::Tensor> rows;
};

// Joins a plan's pieces to tensors that another trainer has laid out. A piece that its owner holds
// in one stretch is used where it lies. Any other is put together at its owner for each step.
class TrainerRows final : public GradientRows, public WeightRows {
 public:
  // The arguments outlive it. Throws kInvalid if the boxes do not cover a piece once.
  TrainerRows(const ShardPlan& plan, std::span<const TrainerLayout> layouts, Communicator& comm,
              at::Device device);

  // Collective. Starts a step from this rank's contiguous box of each tensor. A gradient is of any
  // floating type, or undefined. All stay untouched by the caller until `release`.
  void collect(std::vector<at::Tensor> weights, std::vector<at::Tensor> gradients);
  void release();

  // Both are collective. They do for a kind of state what `collect` and `publish` do for the
  // weights.
  [[nodiscard]] Spread collect_state(std::vector<at::Tensor> held) const;
  void publish_state(const Spread& state) const { hand_back(state, changed_); }

  [[nodiscard]] const at::Tensor& gradient(int piece) const override {
    return gradients_.rows[piece];
  }
  [[nodiscard]] const std::vector<std::int64_t>& present() const override { return present_; }
  void reset() override;
  [[nodiscard]] const at::Tensor& rows(int piece) const override { return weights_.rows[piece]; }
  void publish(const std::vector<bool>& changed) override;

 private:
  // The elements that a piece shares with a rank's box. This rank is the owner, the holder or both.
  struct Link {
    int piece;
    int holder;
    Box part;
    Region in_piece;
    Region in_box;
  };

  void link(int index, const TrainerLayout& layout);
  // Collective. With `as_float`, the rows are FP32 whatever the boxes are.
  [[nodiscard]] Spread put_together(std::vector<at::Tensor> held, bool as_float) const;
  void hand_back(const Spread& spread, const std::vector<bool>& changed) const;

  const ShardPlan& plan_;
  Communicator& comm_;
  at::Device device_;
  std::span<const TrainerLayout> layouts_;
  std::vector<Link> links_;
  // By piece: where it starts in this rank's box, if this rank owns it and holds it in one stretch.
  std::vector<std::optional<std::int64_t>> in_place_;
  Spread weights_;
  Spread gradients_;
  std::vector<std::int64_t> present_;
  std::vector<bool> changed_;
};

}  // namespace muond
