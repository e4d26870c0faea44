#pragma once

#include <map>
#include <span>
#include <vector>

#include "core/optim/muon_update.h"

namespace muond {

struct Rates {
  double muon = 0;
  double adam = 0;
};

// Where things are kept. Neither changes a result.
struct Residence {
  // See WeightPublisher::hold.
  bool sharded_weights = false;
  // With weights on a GPU: masters and moments lie in pinned host memory, which its kernels reach.
  bool state_on_host = false;
};

struct StepExtras {
  // By parameter: an FP32 factor for each row, applied after the update and before publishing.
  std::map<int, at::Tensor> row_factors;
  bool measure = false;
};

// The same on every rank, but for the time.
struct StepReport {
  // Before clipping. NaN for a skipped step.
  double grad_norm = 0;
  double clip_factor = 1;
  // Parameters whose gradient is not finite. If there is one, the step changed nothing.
  std::vector<int> non_finite;
  // Parameters with a direction so small that the normaliser's epsilon shrank their update.
  std::vector<int> collapsed;
  // If the step was measured.
  std::vector<ParameterHealth> health;
  double newton_schulz_ms = 0;
};

// The options under which `plan_optimizer` suits this hardware.
[[nodiscard]] PlanOptions plan_options(const OptimizerSettings& settings, NsHardware hardware,
                                       int world_size, Layout layout);

[[nodiscard]] ShardPlan plan_optimizer(const std::vector<Parameter>& parameters,
                                       const PlanOptions& options);

// The hybrid Muon + AdamW optimizer, with its FP32 masters and state sharded by rows. Its results
// do not depend on the plan's rank count, layout or row counts.
//
// A step is `add_round` once per round of lanes, then `step`. All three calls are collective.
class ShardedOptimizer {
 public:
  // `weights` are the model's tensors, whole and contiguous on one device, in FP32 or BF16; the
  // optimizer writes them. The caller fills `state()`'s masters and then calls `publish_masters`.
  ShardedOptimizer(OptimizerSettings settings, NsHardware hardware,
                   std::vector<Parameter> parameters, ShardPlan plan, Communicator& comm,
                   std::span<const at::Tensor> weights, Residence residence = {});
  ShardedOptimizer(const ShardedOptimizer&) = delete;
  ShardedOptimizer& operator=(const ShardedOptimizer&) = delete;

  // Sets every rank's weights from the masters.
  void publish_masters();

  // See GradientReducer::add_round.
  void add_round(std::span<const at::Tensor> gradients, int lanes) {
    add_round(gradients, lanes, std::vector<bool>(parameters_.size(), true));
  }
  void add_round(std::span<const at::Tensor> gradients, int lanes,
                 const std::vector<bool>& chosen) {
    gradients_.add_round(gradients, lanes, chosen);
  }

  // See WeightPublisher::hold.
  void hold_weights(std::span<const int> now, std::span<const int> next) {
    weights_.hold(now, next);
  }

  // Clips, updates and publishes. A parameter that had a gradient in no lane is left as it is.
  StepReport step(const Rates& rates, const StepExtras& extras = {});

  [[nodiscard]] const OptimizerSettings& settings() const { return settings_; }
  [[nodiscard]] const std::vector<Parameter>& parameters() const { return parameters_; }
  [[nodiscard]] const ShardPlan& plan() const { return plan_; }
  [[nodiscard]] OptimizerState& state() { return state_; }
  [[nodiscard]] const OptimizerState& state() const { return state_; }

 private:
  // Fills in the norm, the clip factor and `non_finite`; returns which parameters have a gradient.
  std::vector<bool> agree(StepReport& report);
  void scale_rows(const std::map<int, at::Tensor>& factors, const std::vector<bool>& active);
  void update_adam(const std::vector<bool>& active, double lr, double clip);

  OptimizerSettings settings_;
  std::vector<Parameter> parameters_;
  ShardPlan plan_;
  std::vector<int> own_pieces_;
  // By parameter, of the last step.
  std::vector<double> gradient_squares_;
  OptimizerState state_;
  GradientReducer gradients_;
  WeightPublisher weights_;
  StepContext context_;
  MuonUpdate muon_;
};

}  // namespace muond
