#include "models/decoder/gpu_attention.h"

#include <ATen/ops/_efficient_attention_backward.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/constant_pad_nd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <cmath>

namespace muond::ops {
namespace {

using torch::autograd::AutogradContext;
using Tensors = std::vector<at::Tensor>;

// Both kernels load heads in vectors of this many elements.
constexpr std::int64_t kHeadMultiple = 8;
// Some cards have no backward pass of flash attention for wider heads.
constexpr std::int64_t kWidestFlashHead = 192;

struct Arguments {
  std::optional<at::Tensor> starts;
  std::int64_t longest;
  std::int64_t window;
  double scale;
};

at::Tensor flash_attention(Tensors heads, double dropout, const Arguments& given) {
  if (given.starts) {
    for (at::Tensor& x : heads) x = x.squeeze(0);
  }
  // Its window is counted in keys before and after a query's own.
  const bool slides = given.window > 0;
  const at::Tensor mixed = std::get<0>(at::_flash_attention_forward(
      heads[0], heads[1], heads[2], given.starts, given.starts, given.longest, given.longest,
      dropout, /*is_causal=*/true, /*return_debug_mask=*/false, given.scale,
      slides ? given.window - 1 : -1, slides ? 0 : -1));
  return given.starts ? mixed.unsqueeze(0) : mixed;
}

// PyTorch's own derivative of this operator forgets the window.
struct EfficientAttention : torch::autograd::Function<EfficientAttention> {
  static constexpr std::int64_t kCausal = 1;

  static at::Tensor forward(AutogradContext* context, const at::Tensor& queries,
                            const at::Tensor& keys, const at::Tensor& values,
                            const Arguments& given) {
    const auto [mixed, log_sums, seed, offset, most_queries, most_keys] =
        at::_efficient_attention_forward(queries, keys, values, /*bias=*/{}, given.starts,
                                         given.starts, given.longest, given.longest,
                                         /*dropout_p=*/0, kCausal, /*compute_log_sumexp=*/true,
                                         given.scale, /*seqlen_k=*/{}, given.window);
    context->save_for_backward({queries, keys, values, mixed, log_sums, seed, offset});
    context->saved_data = {{"starts", given.starts},
                           {"longest", given.longest},
                           {"window", given.window},
                           {"scale", given.scale}};
    return mixed;
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const Tensors saved = context->get_saved_variables();
    auto& given = context->saved_data;
    const auto starts = given["starts"].toOptional<at::Tensor>();
    const std::int64_t longest = given["longest"].toInt();
    const auto [of_queries, of_keys, of_values, of_bias] = at::_efficient_attention_backward(
        gradients[0].contiguous(), saved[0], saved[1], saved[2], /*bias=*/{}, saved[3], starts,
        starts, longest, longest, saved[4], /*dropout_p=*/0, saved[5], saved[6], kCausal,
        /*bias_requires_grad=*/false, given["scale"].toDouble(), /*num_splits_key=*/{},
        given["window"].toInt());
    return {of_queries, of_keys, of_values, {}};
  }
};

at::Tensor efficient_attention(const Tensors& heads, const Arguments& given) {
  // This kernel takes no shared key heads.
  const std::int64_t group = heads[0].size(2) / heads[1].size(2);
  const auto repeated = [&](const at::Tensor& x) {
    return group > 1 ? x.repeat_interleave(group, 2) : x;
  };
  return EfficientAttention::apply(heads[0], repeated(heads[1]), repeated(heads[2]), given);
}

}  // namespace

at::Tensor attend_in_one_call(const at::Tensor& queries, const at::Tensor& keys,
                              const at::Tensor& values, double dropout, const Reach& reach) {
  const std::int64_t width = queries.size(3);
  const bool is_flash = queries.scalar_type() == at::kBFloat16 && width <= kWidestFlashHead;
  // Over parts, the other kernel's two passes would not drop the same weights.
  if (!is_flash && dropout > 0) return {};

  Tensors heads{queries, keys, values};
  const std::int64_t padding = -width & (kHeadMultiple - 1);
  for (at::Tensor& x : heads) x = padding > 0 ? at::constant_pad_nd(x, {0, padding}) : x;
  Arguments given{{}, keys.size(1), reach.window, 1 / std::sqrt(static_cast<double>(width))};
  if (reach.starts.defined()) {
    given.starts = reach.starts;
    // With a longest part of 1, flash attention would take the call for one of generation.
    given.longest = std::max<std::int64_t>(2, std::ranges::max(reach.parts));
  }
  const at::Tensor mixed =
      is_flash ? flash_attention(heads, dropout, given) : efficient_attention(heads, given);
  return padding > 0 ? mixed.slice(3, 0, width) : mixed;
}

}  // namespace muond::ops
