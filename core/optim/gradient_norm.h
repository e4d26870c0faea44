#pragma once

#include <span>

#include "core/optim/step_context.h"

namespace muond {

// By parameter, on the device: the exact sum of the squares in this rank's rows of its gradient.
[[nodiscard]] at::Tensor gradient_squares(const StepContext& context);

// One step's gradient norms, and the scale that follows from them. They are the same on all ranks.
class GradientNorm {
 public:
  // From all ranks' `gradient_squares`, added up. It does not wait for the device. The gradients
  // count as divided by `divisor`.
  GradientNorm(const StepContext& context, const at::Tensor& sums, double divisor);

  // For the update's ops.
  [[nodiscard]] const GradientScale* on_device() const { return scale_in(results_); }

  // Call these once the host has waited for the device.
  [[nodiscard]] const GradientScale& scale() const { return *scale_in(on_host_); }
  // By parameter; NaN where the gradient is not finite.
  [[nodiscard]] std::span<const double> squares() const;

 private:
  [[nodiscard]] static GradientScale* scale_in(const at::Tensor& results) {
    return static_cast<GradientScale*>(results.data_ptr());
  }

  // The scale's bytes, and then the squares.
  at::Tensor results_;
  at::Tensor on_host_;
};

}  // namespace muond
