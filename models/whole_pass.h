#pragma once

#include "models/workload.h"

namespace muond {

// The pass of a model with one stage, whose results are there from the start.
class WholePass final : public Pass {
 public:
  WholePass(std::vector<at::Tensor> gradients, Figures figures)
      : gradients_(std::move(gradients)), figures_(std::move(figures)) {}

  void forward(int /*stage*/) override {}
  std::vector<at::Tensor> backward(int /*stage*/) override { return std::move(gradients_); }
  [[nodiscard]] Figures figures() const override { return figures_; }

 private:
  std::vector<at::Tensor> gradients_;
  Figures figures_;
};

}  // namespace muond
