#pragma once

#include <map>
#include <optional>
#include <vector>

#include "core/optim/singular_range.h"
#include "core/optim/step_context.h"

namespace muond {

// One parameter at one step. The fields are those of the job's ParameterStats.
struct ParameterHealth {
  int parameter = 0;
  double gradient_rms = 0;
  double update_rms = 0;
  double weight_rms = 0;
  double effective_lr = 0;
  // A variant's factor on the rate.
  std::optional<double> damping;
  // The least and the greatest.
  std::optional<std::pair<double, double>> singular_values;
};

// Measures one step without changing it, and without waiting for the device. While it lives it
// holds a copy of this rank's masters.
class StepProbe {
 public:
  // Make it before the update.
  StepProbe(const StepContext& context, const GradientScale* scale);

  // What a probe holds on the weights' device, at its peak.
  [[nodiscard]] static ByRank bytes(const ShardPlan& plan, bool masters_on_host);

  // Takes in a batch of the plan's `matrices` that this rank has orthogonalized.
  void see_update(std::span<const int> matrices, const at::Tensor& orthogonalized);
  // Collective, after the update.
  void see_masters();

  // Collective, once the host has waited for the device. Reports each parameter that is `active`.
  [[nodiscard]] std::vector<ParameterHealth> finish(const std::vector<bool>& active,
                                                    std::span<const double> gradient_squares,
                                                    double muon_lr, double adam_lr) const;

 private:
  // Each copy becomes `keep` times itself plus `take` times its master.
  void blend_masters(float keep, float take) const;
  // Collective. [matrices, 2], over all ranks.
  [[nodiscard]] at::Tensor singular_values() const;

  StepContext context_;
  const GradientScale* scale_;
  // By the index of each of this rank's trained pieces.
  std::map<int, at::Tensor> copies_;
  // For each batch, its matrices.
  std::vector<std::pair<std::span<const int>, SingularRange>> ranges_;
  // By parameter, over all ranks: the exact sums of the change's squares, and of the weights'.
  at::Tensor squares_;
};

}  // namespace muond
