#pragma once

#include <optional>
#include <vector>

#include "core/optim/step_context.h"

namespace muond {

// One parameter at one step. The fields are those of the job's ParameterStats.
struct ParameterHealth {
  int parameter = 0;
  double gradient_rms = 0;
  double update_rms = 0;
  double weight_rms = 0;
  double effective_lr = 0;
  std::optional<double> magma_damping;
  // The least and the greatest.
  std::optional<std::pair<double, double>> singular_values;
};

// Measures one step without changing it. While it lives it holds a copy of this rank's masters.
class StepProbe {
 public:
  // Make it before the update.
  explicit StepProbe(const StepContext& context);

  // What a probe holds on the weights' device, at its peak.
  [[nodiscard]] static ByRank bytes(const ShardPlan& plan, bool on_gpu, bool masters_on_host);

  // Takes in a batch of the plan's `matrices` that this rank has orthogonalized.
  void see_update(std::span<const int> matrices, const at::Tensor& orthogonalized);

  // Collective, after the update. Reports each parameter that is `active`.
  [[nodiscard]] std::vector<ParameterHealth> finish(const std::vector<bool>& active,
                                                    std::span<const double> gradient_squares,
                                                    double muon_lr, double adam_lr) const;

 private:
  StepContext context_;
  // By piece.
  std::vector<at::Tensor> before_;
  // [matrices, 2] in fixed point, so that the communicator's integer sum can share them.
  at::Tensor singular_values_;
};

}  // namespace muond
