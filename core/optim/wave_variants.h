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
  // `matrices` are those of all ranks, sorted, and `own_pieces` this rank's parts of them.
  WaveVariants(const StepContext& context, const MatrixState& matrix_state,
               std::vector<int> matrices, std::span<const MuonPiece> own_pieces,
               const GradientScale* gradient_scale);

  [[nodiscard]] float* piece_state(const StateKind& kind, const Piece& piece) const override;
  [[nodiscard]] float* matrix_state(const StateKind& kind, std::int64_t matrix) const override;
  [[nodiscard]] std::int64_t* exact_sums(std::int64_t count) override;
  void sum_over_ranks(const std::int64_t* sums) override;

 private:
  [[nodiscard]] void* allocate(std::int64_t count, c10::ScalarType type) override;
  void run_ops(const std::type_info& type, const void* ops, std::size_t count) const override;

  const StepContext& context_;
  const MatrixState& matrix_state_;
  std::vector<int> matrices_;
  // For each of `pieces`, its index in the plan.
  std::vector<int> piece_indices_;
  std::vector<at::Tensor> scratch_;
};

}  // namespace muond
