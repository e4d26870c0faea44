#pragma once

#include <functional>
#include <map>

#include "core/optim/adam_update.h"
#include "core/optim/muon_update.h"
#include "core/optim/weight_average.h"

namespace muond {

struct Rates {
  double muon = 0;
  double adam = 0;
};

struct StepExtras {
  // The sum of the lanes is divided by this, before anything else.
  double gradient_divisor = 1;
  // The `gradient_squares` of all ranks, added up, if the caller has done that.
  at::Tensor gradient_squares;
  // By parameter: an FP32 factor for each row, on the device, applied after the update and before
  // publishing.
  std::map<int, at::Tensor> row_factors;
  bool measure = false;
  // Called once the whole update is in the device's queue, before the step's one wait for it.
  std::function<void()> while_device_works;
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
  // Only a Session measures this.
  double newton_schulz_ms = 0;
};

// One rank's part in a step of Muon + AdamW: it clips the reduced gradients, updates its rows, and
// publishes the weights. It keeps nothing between steps but buffers. The context's owner, a Session
// or a TrainerSession, provides the gradients, the weights and the state. The results do not depend
// on the rank count, the layout or who holds which rows.
class OptimizerStep {
 public:
  struct Options {
    NsHardware hardware;
    // Whether transfers go on beside the arithmetic.
    bool overlaps;
    // See NsMethod::mirrors.
    bool mirrors;
    std::optional<double> average_decay;
  };

  // `context` outlives it.
  OptimizerStep(const StepContext& context, const Options& options);

  // Collective. A parameter for which no rank has a gradient is left as it is.
  StepReport run(const Rates& rates, const StepExtras& extras);

  [[nodiscard]] const std::optional<WeightAverage>& average() const { return average_; }

 private:
  // Collective. By parameter: whether any rank has a gradient for it.
  [[nodiscard]] std::vector<bool> find_active() const;
  // Collective.
  [[nodiscard]] at::Tensor total_squares() const;
  void count_updates(const std::vector<bool>& active, int more) const;
  void publish_early(std::span<const int> pieces, const std::vector<bool>& active,
                     const StepExtras& extras) const;
  void scale_rows(const std::map<int, at::Tensor>& factors, const std::vector<bool>& active,
                  const GradientScale* scale) const;
  // Collective, and the host's one wait for the device. Takes MuonUpdate's flags, and returns the
  // parameters that any rank has flagged.
  [[nodiscard]] std::vector<int> wait_for_collapsed(const at::Tensor& flags) const;

  const StepContext& context_;
  bool overlaps_;
  AdamUpdate adam_;
  MuonUpdate muon_;
  std::optional<WeightAverage> average_;
};

}  // namespace muond
