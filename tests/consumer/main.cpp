// Fits a linear layer with the installed optimizer, and prints its weight and then its bias. Half
// way, a new optimizer takes over from the first one's state.

#include <ATen/ops/arange.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/zeros.h>
#include <muond/optimizer.h>

#include <iomanip>
#include <iostream>

int main() {
  const at::Tensor inputs = at::arange(128, at::kFloat).square().sin().view({16, 8});
  const at::Tensor targets = at::arange(64, at::kFloat).square().cos().view({16, 4});
  at::Tensor weight = at::zeros({4, 8}).requires_grad_();
  at::Tensor bias = at::zeros({4}).requires_grad_();
  const std::vector<muond::ParameterSpec> specs{{"weight", {4, 8}}, {"bias", {4}}};

  muond::Optimizer optimizer(specs, {weight, bias});
  for (int step = 1; step <= 6; ++step) {
    at::linear(inputs, weight, bias).sub(targets).square().mean().backward();
    optimizer.step({weight.grad(), bias.grad()}, /*lr_muon=*/0.02, /*lr_adamw=*/0.01);
    weight.mutable_grad().reset();
    bias.mutable_grad().reset();
    if (step != 3) continue;
    const muond::Optimizer::State saved = optimizer.state();
    weight.detach().zero_();
    optimizer = muond::Optimizer(specs, {weight, bias});
    optimizer.load(saved);
  }

  for (const at::Tensor& values : {weight.view(-1), bias}) {
    for (std::int64_t i = 0; i < values.numel(); ++i) {
      std::cout << std::setprecision(9) << values[i].item<float>() << "\n";
    }
  }
}
