#pragma once

#include <span>
#include <vector>

#include "core/optim/step_context.h"

// NorMuon: evens out the neurons of an orthogonalized update, and keeps the update's norm.
namespace muond {

// Collective. Updates the neurons' mean squares from the updates of `matrices` (sorted), of which
// `pieces` are this rank's parts. Returns for each piece an FP32 factor per neuron, on the device.
[[nodiscard]] std::vector<at::Tensor> normuon_scales(const StepContext& context, double beta2,
                                                     std::span<const int> matrices,
                                                     std::span<const MuonPiece> pieces,
                                                     const GradientScale* scale);

}  // namespace muond
