#pragma once

#include "core/optim/step_context.h"

namespace muond {

// The part of a step that takes the `adamw` and `adam` routes. Each rank updates its own rows.
class AdamUpdate {
 public:
  explicit AdamUpdate(const StepContext& context);

  // Updates the parameters marked `active`, whose update counts are already raised. It does not
  // wait for the device.
  void run(const std::vector<bool>& active, double group_lr, const GradientScale* scale) const;

  // The plan's pieces on these routes, of all ranks.
  [[nodiscard]] const std::vector<int>& pieces() const { return pieces_; }

 private:
  StepContext context_;
  std::vector<int> pieces_;
};

}  // namespace muond
