#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/tensor.h>
#include <torch/csrc/autograd/custom_function.h>

#include "core/kernels/staging.h"
#include "models/decoder/gpu_attention.h"
#include "models/decoder/hopper_attention.h"
#include "models/decoder/kernels/causal_attention.h"

namespace muond::ops {
namespace {

using torch::autograd::AutogradContext;
using Tensors = std::vector<at::Tensor>;

struct Operands {
  at::Tensor queries;
  at::Tensor keys;
  at::Tensor values;
  at::Tensor output;
  at::Tensor log_sums;
  // [batch, heads], in the forward pass.
  float* largest_logits = nullptr;

  // Calls `work(head, offset in the queries, offset in the keys)` for each sequence's key heads.
  template <typename T, typename Work>
  void for_each_head(const Work& work) const {
    const std::int64_t length = keys.size(1);
    const std::int64_t heads = keys.size(2);
    const std::int64_t width = keys.size(3);
    const std::int64_t group = queries.size(2) / heads;
    at::parallel_for(0, keys.size(0) * heads, 1, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t task = begin; task < end; ++task) {
        const std::int64_t in_keys = (task / heads * length * heads + task % heads) * width;
        const std::int64_t in_queries = in_keys * group;
        work(
            CausalAttention<T>{
                length, width, group, heads * group * width, heads * width,
                queries.const_data_ptr<T>() + in_queries, keys.const_data_ptr<T>() + in_keys,
                values.const_data_ptr<T>() + in_keys, output.data_ptr<T>() + in_queries,
                log_sums.data_ptr<float>() + task * group * length,
                largest_logits != nullptr ? largest_logits + task * group : nullptr},
            in_queries, in_keys);
      }
    });
  }

  template <typename Work>
  void for_each_head(const Work& work) const {
    keys.scalar_type() == at::kFloat ? for_each_head<float, Work>(work)
                                     : for_each_head<at::BFloat16, Work>(work);
  }
};

struct Attend : torch::autograd::Function<Attend> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& queries,
                            const at::Tensor& keys, const at::Tensor& values,
                            float* largest_logits) {
    const Operands operands{
        queries,
        keys,
        values,
        at::empty_like(queries),
        queries.new_empty({queries.size(0), queries.size(2), queries.size(1)}, at::kFloat),
        largest_logits};
    operands.for_each_head(
        [](const auto& head, auto /*in_queries*/, auto /*in_keys*/) { head.forward(); });
    context->save_for_backward({queries, keys, values, operands.output, operands.log_sums});
    return operands.output;
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const Tensors saved = context->get_saved_variables();
    const Operands operands{saved[0], saved[1], saved[2], saved[3], saved[4]};
    const at::Tensor upstream = gradients[0].contiguous();
    Tensors results{at::empty_like(operands.queries),
                    at::empty_like(operands.keys),
                    at::empty_like(operands.values),
                    {}};
    operands.for_each_head(
        [&]<typename T>(const CausalAttention<T>& head, auto in_queries, auto in_keys) {
          head.backward({upstream.const_data_ptr<T>() + in_queries,
                         results[0].data_ptr<T>() + in_queries, results[1].data_ptr<T>() + in_keys,
                         results[2].data_ptr<T>() + in_keys});
        });
    return results;
  }
};

// [queries, keys]: whether each of the last `queries` positions attends to each of `keys`.
at::Tensor visible(std::int64_t queries, std::int64_t keys, std::int64_t window,
                   at::Device device) {
  const at::Tensor past =
      at::ones({queries, keys}, at::device(device).dtype(at::kBool)).tril(keys - queries);
  return window > 0 ? past.triu(keys - queries - window + 1) : past;
}

// The CPU's kernel finds the largest logits as it goes.
at::Tensor attend_whole(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                        double dropout, at::Tensor* largest_logits, const Reach& reach) {
  const std::int64_t window = reach.window < keys.size(1) ? reach.window : 0;
  if (!keys.is_cpu() || reach.is_plain || dropout > 0 || window > 0 ||
      !causal_attention_gains(keys.scalar_type() == at::kBFloat16)) {
    if (largest_logits != nullptr)
      *largest_logits = plain::largest_logits(queries, keys, {.window = window});
    return plain::attend(queries, keys, values, dropout, window);
  }
  const at::Tensor largest = at::full({queries.size(0), queries.size(2)}, -INFINITY, at::kFloat);
  at::Tensor mixed = Attend::apply(queries.contiguous(), keys.contiguous(), values.contiguous(),
                                   largest.data_ptr<float>());
  if (largest_logits != nullptr) *largest_logits = largest.amax(0);
  return mixed;
}

Tensors parts_of(const at::Tensor& heads, const Reach& reach) {
  return reach.parts.size() < 2 ? Tensors{heads} : heads.split_with_sizes(reach.parts, 1);
}

at::Tensor larger(const at::Tensor& so_far, const at::Tensor& next) {
  return so_far.defined() ? next.maximum(so_far) : next;
}

at::Tensor attend_part_by_part(const at::Tensor& queries, const at::Tensor& keys,
                               const at::Tensor& values, double dropout, at::Tensor* largest_logits,
                               const Reach& reach) {
  Tensors parts = parts_of(queries, reach);
  const Tensors their_keys = parts_of(keys, reach);
  const Tensors their_values = parts_of(values, reach);
  for (std::size_t index = 0; index < parts.size(); ++index) {
    at::Tensor largest;
    parts[index] = attend_whole(parts[index], their_keys[index], their_values[index], dropout,
                                largest_logits != nullptr ? &largest : nullptr, reach);
    if (largest_logits != nullptr) *largest_logits = larger(*largest_logits, largest);
  }
  return parts.size() == 1 ? parts.front() : at::cat(parts, 1);
}

}  // namespace

Reach Reach::in_parts(std::vector<std::int64_t> lengths, at::Device device) {
  Reach reach{std::move(lengths)};
  if (reach.parts.size() < 2) return reach;
  std::vector<std::int32_t> starts{0};
  for (const std::int64_t length : reach.parts)
    starts.push_back(starts.back() + static_cast<std::int32_t>(length));
  reach.starts = send_to(device, at::tensor(starts));
  return reach;
}

at::Tensor attend(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                  double dropout, at::Tensor* largest_logits, const Reach& reach) {
  if (largest_logits != nullptr) largest_logits->reset();
  const bool is_masked =
      reach.starts.defined() || (reach.window > 0 && reach.window < keys.size(1));
  const bool is_fused = keys.is_cuda() && !reach.is_plain;
  at::Tensor mixed;
  if (is_fused && dropout == 0)
    mixed = attend_on_hopper(queries, keys, values, largest_logits, reach);
  if (mixed.defined()) return mixed;
  if (is_fused && is_masked) mixed = attend_in_one_call(queries, keys, values, dropout, reach);
  if (!mixed.defined())
    return attend_part_by_part(queries, keys, values, dropout, largest_logits, reach);
  if (largest_logits != nullptr) *largest_logits = plain::largest_logits(queries, keys, reach);
  return mixed;
}

// LibTorch's fused attention never forms the logits, so they are formed here, a strip at a time.
at::Tensor plain::largest_logits(const at::Tensor& queries, const at::Tensor& keys,
                                 const Reach& reach) {
  const c10::NoGradGuard no_gradients;
  const std::int64_t length = queries.size(1);
  const at::Tensor wide_keys =
      keys.transpose(1, 2).to(at::kFloat).repeat_interleave(queries.size(2) / keys.size(2), 1);
  std::int64_t window = reach.window > 0 ? reach.window : length;
  // By position, the number of its part.
  at::Tensor parts;
  if (reach.starts.defined()) {
    window = std::min(window, std::ranges::max(reach.parts));
    parts = at::arange(length, reach.starts.options()).unsqueeze(1).ge(reach.starts).sum(1);
  }
  at::Tensor largest;
  for (std::int64_t top = 0; top < length; top += kLogitStrip) {
    const std::int64_t first = std::max<std::int64_t>(0, top - window + 1);
    const std::int64_t end = std::min(length, top + kLogitStrip);
    const at::Tensor hidden = visible(end - top, end - first, window, keys.device()).logical_not();
    if (parts.defined())
      hidden.logical_or_(parts.slice(0, top, end).unsqueeze(1).ne(parts.slice(0, first, end)));
    const at::Tensor strip = queries.transpose(1, 2)
                                 .slice(2, top, end)
                                 .to(at::kFloat)
                                 .matmul(wide_keys.slice(2, first, end).mT())
                                 .masked_fill_(hidden, -INFINITY)
                                 .amax({0, 2, 3});
    largest = larger(largest, strip);
  }
  return largest.div(std::sqrt(static_cast<double>(queries.size(3))));
}

at::Tensor plain::attend(const at::Tensor& queries, const at::Tensor& keys,
                         const at::Tensor& values, double dropout, std::int64_t window) {
  const std::int64_t group = queries.size(2) / keys.size(2);
  // CUDA's only fused kernel for FP32, or for a mask, takes no grouped heads.
  const bool expands =
      group > 1 && keys.is_cuda() && (keys.scalar_type() == at::kFloat || window > 0);
  const auto by_head = [&](const at::Tensor& x) {
    const at::Tensor heads = x.transpose(1, 2);
    return expands ? heads.unsqueeze(2).expand({-1, -1, group, -1, -1}).flatten(1, 2) : heads;
  };
  const auto mix = [&](const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                       const std::optional<at::Tensor>& mask) {
    return at::scaled_dot_product_attention(q.transpose(1, 2), by_head(k), by_head(v), mask,
                                            dropout,
                                            /*is_causal=*/!mask, /*scale=*/{},
                                            /*enable_gqa=*/group > 1 && !expands)
        .transpose(1, 2);
  };
  if (window == 0) return mix(queries, keys, values, std::nullopt);

  // A strip of queries at a time, with only the keys that it reaches, so that the work grows with
  // the length and not with its square.
  const std::int64_t height = std::max(window, kLogitStrip);
  Tensors strips = queries.split(height, 1);
  for (std::int64_t top = 0; at::Tensor& strip : strips) {
    const std::int64_t first = std::max<std::int64_t>(0, top - window + 1);
    top += strip.size(1);
    strip = mix(strip, keys.slice(1, first, top), values.slice(1, first, top),
                visible(strip.size(1), top - first, window, keys.device()));
  }
  return at::cat(strips, 1);
}

}  // namespace muond::ops
