#include "models/decoder/self_check.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/nll_loss.h>
#include <ATen/ops/randn.h>
#include <torch/csrc/autograd/autograd.h>

#include "core/kernels/kernels.h"
#include "models/decoder/ops.h"

namespace muond::ops {
namespace {

using Tensors = std::vector<at::Tensor>;
// The sums are by input, for those that an operator takes as a Weight.
using Operator = std::function<at::Tensor(const Tensors& x, Tensors& sums)>;

class Checker {
 public:
  Checker(c10::Device device, at::ScalarType type, SelfCheck& result)
      : options_(at::device(device).dtype(type)), result_(result) {}

  at::Tensor draw(at::IntArrayRef shape) {
    return at::randn(shape, numbers_, at::kFloat).to(options_);
  }

  void check(const char* name, const std::vector<std::vector<std::int64_t>>& shapes,
             const Operator& fused, const Operator& plain) {
    Tensors inputs;
    for (const auto& shape : shapes) inputs.push_back(draw(shape));
    at::Tensor seed;
    const Tensors ours = evaluate(fused, inputs, inputs.front().scalar_type(), seed);
    const Tensors exact = evaluate(plain, inputs, at::kDouble, seed);
    for (std::size_t i = 0; i < ours.size(); ++i) compare(name, ours[i], exact[i]);
  }

  void compare(const char* name, const at::Tensor& ours, const at::Tensor& exact) {
    const at::ScalarType type = options_.dtype().toScalarType();
    const double allowed = (type == at::kFloat ? 1e-5 : 2e-2) * exact.norm().item<double>();
    ++result_.count;
    if (ours.to(at::kDouble).sub(exact).norm().item<double>() <= allowed) return;
    const std::string what = c10::str(name, " in ", type);
    if (std::ranges::count(result_.failed, what) == 0) result_.failed.push_back(what);
  }

 private:
  // The result, and then each input's gradient.
  Tensors evaluate(const Operator& function, Tensors inputs, at::ScalarType type,
                   at::Tensor& seed) {
    for (at::Tensor& x : inputs) x = x.to(type, false, /*copy=*/true).set_requires_grad(true);
    Tensors sums(inputs.size());
    const at::Tensor y = function(inputs, sums);
    if (!seed.defined()) seed = y.dim() == 0 ? y.new_ones({}) : draw(y.sizes());
    Tensors found = torch::autograd::grad({y}, inputs, {seed.to(y.scalar_type())}, false, false,
                                          /*allow_unused=*/true);
    for (std::size_t i = 0; i < found.size(); ++i)
      found[i] = sums[i].defined() ? sums[i] : found[i];
    found.insert(found.begin(), y.detach());
    return found;
  }

  at::TensorOptions options_;
  at::Generator numbers_ = at::detail::createCPUGenerator(0);
  SelfCheck& result_;
};

void check_operators(Checker& checker, c10::Device device) {
  const at::Tensor tokens =
      at::arange(70, at::device(device).dtype(at::kLong)).mul(37).remainder(50);
  const at::Tensor targets = tokens.mul(21).masked_fill(tokens.lt(9), kNoTarget);
  const at::Tensor angles = checker.draw({35, 8}).to(at::kFloat);
  checker.check(
      "linear", {{70, 600}, {50, 600}, {70, 50}},
      [](const Tensors& x, Tensors& sums) { return linear(x[0], {x[1], &sums[1]}, x[2]); },
      [](const Tensors& x, Tensors&) { return at::linear(x[0], x[1]).add(x[2]); });
  checker.check(
      "embedding", {{50, 24}},
      [&](const Tensors& x, Tensors& sums) { return embed(tokens, {x[0], sums.data()}, 3); },
      [&](const Tensors& x, Tensors&) { return at::embedding(x[0], tokens, 3); });
  checker.check(
      "RMSNorm", {{70, 300}, {300}},
      [](const Tensors& x, Tensors&) { return rms_norm(x[0], x[1], 1e-6); },
      [](const Tensors& x, Tensors&) { return plain::rms_norm(x[0], x[1], 1e-6); });
  checker.check(
      "rotary positions", {{2, 35, 40, 16}},
      [&](const Tensors& x, Tensors&) { return rotate(x[0], angles.cos(), angles.sin()); },
      [&](const Tensors& x, Tensors&) { return plain::rotate(x[0], angles.cos(), angles.sin()); });
  checker.check(
      "SwiGLU", {{70, 300}, {70, 300}},
      [](const Tensors& x, Tensors&) { return swiglu(x[0], x[1]); },
      [](const Tensors& x, Tensors&) { return plain::swiglu(x[0], x[1]); });
  checker.check(
      "attention", {{2, 150, 4, 32}, {2, 150, 2, 32}, {2, 150, 2, 32}},
      [](const Tensors& x, Tensors&) { return attend(x[0], x[1], x[2], 0); },
      [](const Tensors& x, Tensors&) { return plain::attend(x[0], x[1], x[2], 0); });
  checker.check(
      "the head's loss", {{70, 4}, {1031, 4}},
      [&](const Tensors& x, Tensors& sums) { return head_loss(x[0], {x[1], &sums[1]}, targets); },
      [&](const Tensors& x, Tensors&) {
        return at::nll_loss(at::linear(x[0], x[1]).log_softmax(1), targets, {}, at::Reduction::Sum,
                            kNoTarget);
      });
}

// The first expert has no rows.
void check_grouped_product(Checker& checker, c10::Device device) {
  const at::Tensor counts = at::arange(3, at::device(device).dtype(at::kLong)).mul(23);
  checker.check(
      "the experts' product", {{69, 64}, {3, 48, 64}},
      [&](const Tensors& x, Tensors&) { return grouped_linear(x[0], x[1], counts); },
      [](const Tensors& x, Tensors&) {
        return at::cat({at::linear(x[0].narrow(0, 0, 23), x[1][1]),
                        at::linear(x[0].narrow(0, 23, 46), x[1][2])});
      });
}

void check_symmetric_product(Checker& checker, c10::Device device) {
  const at::Tensor x = checker.draw({2, 1100, 40});
  const at::Tensor out = x.new_empty({2, 1100, 1100});
  kernels_for(device).multiply({out, x, x.mT(), 1, {}, 0, /*symmetric=*/true});
  checker.compare("the symmetric product", out, x.to(at::kDouble).matmul(x.to(at::kDouble).mT()));
}

}  // namespace

SelfCheck check_kernels(c10::Device device) {
  // This loads LibTorch's CUDA half, where that is needed.
  std::ignore = kernels_for(device);
  SelfCheck result;
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16}) {
    Checker checker(device, type, result);
    check_operators(checker, device);
    check_symmetric_product(checker, device);
    if (type == at::kBFloat16 && (device.is_cpu() || uses_trial_kernels()))
      check_grouped_product(checker, device);
  }
  return result;
}

}  // namespace muond::ops
