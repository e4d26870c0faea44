#pragma once

#include <functional>

#include "core/optim/step_context.h"

namespace muond {

// Copies rows of the state from their owners to other ranks.
class RowGatherer {
 public:
  // Whether a rank gets a piece. It gives the same answers on all ranks.
  using Wants = std::function<bool(int rank, const Piece& piece)>;

  // `keeps_master` is by parameter.
  RowGatherer(const StepContext& context, const std::vector<bool>& keeps_master);

  // Collective. Returns, on `device`, the rows that this rank wants and does not own. Only one
  // parameter's are on the weights' device at a time.
  [[nodiscard]] std::vector<StateRows> gather(const Wants& wants, at::Device device) const;

 private:
  StepContext context_;
  // The state of all ranks, with shapes in place of values.
  OptimizerState shapes_;
};

}  // namespace muond
