
#include <ATen/ops/histc.h>

#include <numeric>

#include "tests/simulated_gpu/stand_ins.h"

namespace simulated_gpu {
namespace {

using torch::jit::Stack;

std::vector<std::int64_t> normalized_axes(const Call& call) {
  std::vector<std::int64_t> axes(call["normalized_shape"].toListRef().size());
  std::iota(axes.begin(), axes.end(), -std::ssize(axes));
  return axes;
}

Stack rms_norm(const Call& call) {
  const at::Tensor input = call.tensor("input");
  const at::Tensor weight = call.tensor("weight");
  const at::Tensor x = widened(input);
  const double eps =
      call["eps"].toOptional<double>().value_or(std::numeric_limits<float>::epsilon());
  const at::Tensor scales = x.square().mean(normalized_axes(call), true).add(eps).rsqrt();
  const at::Tensor normed = x.mul(scales);
  return {(weight.defined() ? normed.mul(weight) : normed).to(input.dtype()), scales};
}

Stack rms_norm_backward(const Call& call) {
  const at::Tensor input = call.tensor("input");
  const at::Tensor weight = call.tensor("weight");
  const at::Tensor scales = call.tensor("rstd");
  const at::Tensor upstream = widened(call.tensor("grad_out"));
  const at::Tensor normed = widened(input).mul(scales);
  const at::Tensor weighted = weight.defined() ? upstream.mul(weight) : upstream;
  const at::Tensor along = normed.mul(weighted.mul(normed).mean(normalized_axes(call), true));
  return {weighted.sub(along).mul(scales).to(input.dtype()),
          weight.defined() ? upstream.mul(normed).sum_to_size(weight.sizes()).to(weight.dtype())
                           : at::Tensor()};
}

// The CPU's takes no integers, with which mixtures count their experts' tokens.
Stack histogram(const Call& call) {
  const at::Tensor values = call.tensor("self");
  return {at::histc(values.to(at::kDouble), call["bins"].toInt(), call["min"].toScalar(),
                    call["max"].toScalar())
              .to(values.dtype())};
}

}  // namespace

StandIns layer_stand_ins() {
  return {{"_fused_rms_norm", rms_norm},
          {"_fused_rms_norm_backward", rms_norm_backward},
          {"histc", histogram}};
}

}  // namespace simulated_gpu
