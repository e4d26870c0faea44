#pragma once

#include <map>

#include "core/optim/step_context.h"

namespace muond {

// One step's copy, on the device, of the variants' numbers for each matrix.
class MatrixState {
 public:
  explicit MatrixState(const StepContext& context);

  [[nodiscard]] float* on_device(std::string_view kind, int matrix) const {
    return by_kind_.at(kind).data_ptr<float>() + matrix;
  }

  // After the last wave, starts the numbers' way back to the host.
  void fetch();
  // Once the host has waited for the device, puts them into the state.
  void store() const;

 private:
  const StepContext& context_;
  // Each has a number for every matrix of the plan.
  std::map<std::string_view, at::Tensor> by_kind_;
};

// What the variants see of one wave of matrices.
class WaveVariants final : public VariantStep {
 public:
  // What all waves of a step share.
  struct OfStep {
    const MatrixState& matrix_state;
    // By the plan's matrix, in int64.
    at::Tensor refusals;
    double lr;
    const GradientScale* scale;
  };

  // `in_plan` are the matrices of all ranks, sorted, and `own_pieces` this rank's parts of them.
  WaveVariants(const StepContext& context, const OfStep& step, std::vector<int> in_plan,
               std::span<const MuonPiece> own_pieces);

  [[nodiscard]] float* piece_state(const StateKind& kind, const Piece& piece) const override;
  [[nodiscard]] std::int64_t state_width(const StateKind& kind, const Piece& piece) const override;
  [[nodiscard]] float* matrix_state(const StateKind& kind, std::int64_t matrix) const override;
  [[nodiscard]] std::int64_t* zeros(std::int64_t count) override;
  void sum_over_ranks(const std::int64_t* sums) override;
  [[nodiscard]] std::int64_t* refusal_of(std::int64_t matrix) const override;

  // By its index in the plan.
  [[nodiscard]] const Matrix& matrix_at(int index) const { return matrices[place_of(index)]; }
  // The scratch tensor that holds this address.
  [[nodiscard]] const at::Tensor& scratch_with(const void* address) const;
  // Memory of zeros that lasts as long.
  [[nodiscard]] Elements zero_elements(std::int64_t count, c10::ScalarType type);

 private:
  [[nodiscard]] void* allocate(std::int64_t count, c10::ScalarType type) override;
  void run_ops(const std::type_info& type, const void* ops, std::size_t count) const override;

  [[nodiscard]] std::int64_t place_of(int index) const;
  [[nodiscard]] at::Tensor& state_of(const StateKind& kind, const Piece& piece) const;

  const StepContext& context_;
  const OfStep& step_;
  std::vector<int> in_plan_;
  // For each of `pieces`, its index in the plan.
  std::vector<int> piece_indices_;
  std::vector<at::Tensor> scratch_;
};

}  // namespace muond
