#pragma once

#include <span>

#include "core/optim/step_context.h"

// DeePMD-kit's Magma: a matrix whose gradient disagrees with its momentum takes smaller steps.
namespace muond {

// Collective. Updates the scores of `matrices` (sorted) from the new momentum. `pieces` are this
// rank's parts of them, and `gradient_factor` the factor on the gradients.
void update_magma_scores(const StepContext& context, std::span<const int> matrices,
                         std::span<const MuonPiece> pieces, double gradient_factor);

[[nodiscard]] inline double magma_damping(float score) { return 0.1 + 0.9 * score; }

}  // namespace muond
