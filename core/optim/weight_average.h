#pragma once

#include "core/optim/step_context.h"

namespace muond {

// A moving average of the masters, which lies with their rows. No call communicates.
class WeightAverage {
 public:
  // After each step, the average keeps the share `decay`.
  WeightAverage(const StepContext& context, double decay) : context_(context), decay_(decay) {}

  void start_at_masters() const;
  void update(const GradientScale* scale) const;
  void swap_with_masters() const;

 private:
  StepContext context_;
  double decay_;
};

}  // namespace muond
