#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "muond/communicator.h"
#include "muond/presets.h"
#include "muond/schedule.h"
#include "muond/settings.h"

namespace muond {

// The hybrid Muon + AdamW optimizer, for a LibTorch program's own training loop. With several
// ranks every call is collective, and each rank keeps only its share of the state. A bad argument
// throws std::runtime_error.
class Optimizer {
 public:
  using State = std::map<std::string, at::Tensor>;

  struct Step {
    // Before clipping.
    double grad_norm = 0;
    // Parameters whose gradient is not finite. If there is one, the step changed nothing.
    std::vector<std::string> non_finite;
  };

  // `weights` has a tensor for each of `specs`: contiguous, on one device, all FP32 or all BF16,
  // and equal on all ranks. Steps write to them. `comm` outlives this; null is a single rank.
  Optimizer(const std::vector<ParameterSpec>& specs, const std::vector<at::Tensor>& weights,
            const OptimizerSettings& settings = preset(Dialect::kTorch).settings,
            const RoutingSettings& routing = {.use_muon = true}, Communicator* comm = nullptr);
  Optimizer(Optimizer&&) noexcept;
  Optimizer& operator=(Optimizer&&) noexcept;
  ~Optimizer();

  // One gradient per weight, undefined where there is none. The ranks' gradients are added in
  // pairs, over a fixed tree of their numbers.
  Step step(const std::vector<at::Tensor>& gradients, double lr_muon, double lr_adamw);

  // A copy of this rank's share of the state, masters included, keyed by parameter name and rows.
  // It does not communicate.
  [[nodiscard]] State state() const;
  // Takes a state that was saved under the same settings, and sets the weights from it. On the same
  // rank count, this rank's own share is enough. On any count, pass all ranks' shares, joined with
  // `State::merge`. If it does not fit on some rank, every rank throws and nothing changes.
  void load(const State& state);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace muond
