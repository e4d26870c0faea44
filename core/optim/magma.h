#pragma once

#include <span>

#include "core/optim/step_context.h"

namespace muond {

// DeePMD-kit's Magma: a matrix whose gradient disagrees with its momentum takes smaller steps. This
// is one step's copy of the state's scores, on the device.
class MagmaScores {
 public:
  explicit MagmaScores(const StepContext& context);

  // Collective. Updates the scores of `matrices` (sorted) from the new momentum. `pieces` are this
  // rank's parts of them.
  void update(std::span<const int> matrices, std::span<const MuonPiece> pieces,
              const GradientScale* scale) const;

  [[nodiscard]] const float* on_device(int matrix) const {
    return scores_.const_data_ptr<float>() + matrix;
  }

  // After the last update, starts their way back to the host.
  void fetch();
  // Once the host has waited for the device, puts them into the state.
  void store() const;

 private:
  const StepContext& context_;
  // By the plan's matrix.
  at::Tensor scores_;
};

}  // namespace muond
