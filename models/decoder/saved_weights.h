#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include "models/decoder/ops.h"

namespace muond::ops {

// An autograd function's weights, on their way from its forward to its backward pass.
struct SavedWeights : torch::CustomClassHolder {
  explicit SavedWeights(std::vector<Weight> given) : all(std::move(given)) {}

  // One input that makes autograd come to the function.
  [[nodiscard]] at::Tensor trained() const {
    const auto found = std::ranges::find_if(all, [](const Weight& w) { return w.sum != nullptr; });
    return (found != all.end() ? *found : all.front()).values;
  }

  static void save(torch::autograd::AutogradContext* context,
                   const c10::intrusive_ptr<SavedWeights>& weights) {
    context->saved_data["weights"] = c10::IValue::make_capsule(weights);
  }
  static std::span<const Weight> of(torch::autograd::AutogradContext* context) {
    return static_cast<const SavedWeights&>(*context->saved_data["weights"].toCapsule()).all;
  }

  std::vector<Weight> all;
};

}  // namespace muond::ops
