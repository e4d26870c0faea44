#pragma once

#include <span>

#include "core/comm/communicator.h"
#include "core/sharding/step_rows.h"
#include "core/sharding/trainer_layout.h"

namespace muond {

// Joins a plan's pieces to weights and reduced gradients that another trainer has laid out. A piece
// that its owner holds in one stretch is used where it lies. Any other is put together at its owner
// for each step. All of the arguments outlive it.
class TrainerRows final : public GradientRows, public WeightRows {
 public:
  // Throws kInvalid if the boxes do not cover a piece once.
  TrainerRows(const ShardPlan& plan, std::span<const TrainerLayout> layouts, Communicator& comm,
              at::Device device);

  // Collective. Starts a step from this rank's box of each tensor, contiguous. A gradient is of any
  // floating type, or undefined. Both stay untouched by the caller until `release`.
  void collect(std::span<const at::Tensor> weights, std::span<const at::Tensor> gradients);
  void release();

  [[nodiscard]] const at::Tensor& gradient(int piece) const override { return gradients_[piece]; }
  [[nodiscard]] const std::vector<std::int64_t>& present() const override { return present_; }
  void reset() override;
  [[nodiscard]] const at::Tensor& rows(int piece) const override { return rows_[piece]; }
  void publish(const std::vector<bool>& changed) override;

 private:
  // The elements that a piece shares with a rank's box. This rank is the owner, the holder or both.
  struct Link {
    int piece;
    int holder;
    // Of the ranks with the same box, the one that the owner reads from.
    bool is_source;
    Box part;
    Region in_piece;
    Region in_box;

    [[nodiscard]] at::Tensor of_piece(const at::Tensor& rows) const {
      return in_piece.view(rows, part);
    }
    [[nodiscard]] at::Tensor of_box(const at::Tensor& held) const {
      return in_box.view(held, part);
    }
  };

  void link(int index, const TrainerLayout& layout);

  const ShardPlan& plan_;
  std::span<const TrainerLayout> layouts_;
  Communicator& comm_;
  at::Device device_;
  std::vector<Link> links_;
  // By piece: where it starts in this rank's box, if this rank owns it and holds it in one stretch.
  std::vector<std::optional<std::int64_t>> in_place_;
  std::vector<at::Tensor> weights_;
  std::vector<at::Tensor> rows_;
  std::vector<at::Tensor> gradients_;
  std::vector<std::int64_t> present_;
};

}  // namespace muond
