#include "models/decoder/decoder.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/full.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/silu.h>
#include <c10/core/GradMode.h>

#include <numbers>

#include "models/decoder/ops.h"

namespace muond {
namespace {

constexpr std::int64_t kStrip = 128;

at::Tensor rotary_frequencies(const DecoderSpec& spec) {
  const at::Tensor exponents = at::arange(0, spec.head_dim, 2, at::kFloat).div(spec.head_dim);
  at::Tensor frequencies = at::pow(spec.rope_theta, exponents).reciprocal();
  if (!spec.rope_scaling) return frequencies;
  const DecoderSpec::RopeScaling& scaling = *spec.rope_scaling;
  at::Tensor slowed = frequencies.div(scaling.factor);
  if (!scaling.by_frequency) return slowed;
  const at::Tensor turns =
      frequencies.mul(static_cast<double>(scaling.original_length) / (2 * std::numbers::pi));
  return slowed.lerp(frequencies, turns.sub(scaling.low_freq_factor)
                                      .div(scaling.high_freq_factor - scaling.low_freq_factor)
                                      .clamp(0, 1));
}

at::Tensor activate(const std::string& name, const at::Tensor& x) {
  if (name == "silu") return at::silu(x);
  return name == "relu" ? x.relu() : at::gelu(x, name == "gelu" ? "none" : "tanh");
}

// Fused attention never forms the logits, so they are formed again here, a strip at a time. Both
// tensors are [batch, heads, length, head_dim].
at::Tensor largest_causal_logits(const at::Tensor& queries, const at::Tensor& keys) {
  const c10::NoGradGuard no_gradients;
  const std::int64_t length = queries.size(2);
  const at::Tensor wide_keys =
      keys.to(at::kFloat).repeat_interleave(queries.size(1) / keys.size(1), 1);
  at::Tensor largest;
  for (std::int64_t top = 0; top < length; top += kStrip) {
    const std::int64_t end = std::min(length, top + kStrip);
    const at::Tensor future =
        at::full({end - top, end}, -INFINITY, wide_keys.options()).triu(top + 1);
    const at::Tensor strip = queries.slice(2, top, end)
                                 .to(at::kFloat)
                                 .matmul(wide_keys.slice(2, 0, end).mT())
                                 .add_(future)
                                 .amax({0, 2, 3});
    largest = largest.defined() ? largest.maximum(strip) : strip;
  }
  return largest.div(std::sqrt(static_cast<double>(queries.size(3))));
}

}  // namespace

Decoder::Decoder(const DecoderLayout& layout, std::span<const at::Tensor> weights,
                 std::int64_t length, bool training)
    : layout_(layout), spec_(layout.spec), weights_(weights), training_(training) {
  if (layout.positions) return;
  const at::Device device = weights.front().device();
  const at::Tensor angles = at::arange(length, at::device(device).dtype(at::kFloat))
                                .outer(rotary_frequencies(spec_).to(device));
  cos_ = angles.cos();
  sin_ = angles.sin();
}

at::Tensor Decoder::embed(const at::Tensor& tokens) const {
  at::Tensor x = at::embedding(weights_[layout_.embedding], tokens, spec_.padding_token);
  if (layout_.positions) x = x.add(weights_[*layout_.positions].narrow(0, 0, tokens.size(1)));
  return dropout(x, spec_.embedding_dropout);
}

Decoder::LayerOutput Decoder::layer(int index, const at::Tensor& x, bool measure_logits) const {
  const Layout::Layer& layer = layout_.layers[index];
  LayerOutput output;
  const at::Tensor attended = attention(layer, norm(layer.attention_norm, x),
                                        measure_logits ? &output.largest_logits : nullptr);
  const at::Tensor middle = x.add(dropout(attended, spec_.residual_dropout));
  const at::Tensor normed = norm(layer.mlp_norm, middle);
  const at::Tensor mixed =
      layer.router ? experts(layer, normed, output) : mlp(layer.mlps.front(), normed);
  output.hidden = middle.add(dropout(mixed, spec_.residual_dropout));
  return output;
}

at::Tensor Decoder::loss(const at::Tensor& x, const at::Tensor& targets) const {
  return ops::head_loss(norm(layout_.final_norm, x).flatten(0, 1), weights_[layout_.head],
                        targets.flatten());
}

at::Tensor Decoder::norm(const Layout::Norm& norm, const at::Tensor& x) const {
  if (!norm.bias) return ops::rms_norm(x, weights_[norm.weight], spec_.norm_eps);
  return at::layer_norm(x, {x.size(-1)}, weights_[norm.weight], weights_[*norm.bias],
                        spec_.norm_eps);
}

at::Tensor Decoder::linear(const Layout::Linear& layer, const at::Tensor& x) const {
  at::Tensor y = ops::linear(x, weights_[layer.weight]);
  if (layer.bias) y = y.add(weights_[*layer.bias]);
  if (!layer.lora_a || !layer.lora_b) return y;
  const at::Tensor narrow = ops::linear(dropout(x, spec_.lora->dropout), weights_[*layer.lora_a]);
  return y.add(ops::linear(narrow.mul(layout_.lora_scale()), weights_[*layer.lora_b]));
}

at::Tensor Decoder::dropout(const at::Tensor& x, double probability) const {
  return training_ && probability > 0 ? at::dropout(x, probability, /*train=*/true) : x;
}

at::Tensor Decoder::attention(const Layout::Layer& layer, const at::Tensor& x,
                              at::Tensor* largest_logits) const {
  std::vector<at::Tensor> qkv;
  qkv.reserve(3);
  for (const Layout::Linear& projection : layer.qkv) qkv.push_back(linear(projection, x));
  if (qkv.size() == 1)
    qkv = qkv.front().split_with_sizes(layout_.parameters[layer.qkv.front().weight].blocks, 2);
  for (int part = 0; at::Tensor& heads : qkv) {
    heads = heads.unflatten(2, {-1, spec_.head_dim});
    if (part < 2) {
      if (const auto& own = part == 0 ? layer.query_norm : layer.key_norm)
        heads = norm(*own, heads);
      if (cos_.defined()) heads = ops::rotate(heads, cos_, sin_);
    }
    ++part;
  }
  if (largest_logits != nullptr)
    *largest_logits = largest_causal_logits(qkv[0].transpose(1, 2), qkv[1].transpose(1, 2));
  const at::Tensor mixed =
      ops::attend(qkv[0], qkv[1], qkv[2], training_ ? spec_.attention_dropout : 0);
  return linear(layer.output, mixed.flatten(2));
}

at::Tensor Decoder::mlp(const Layout::Mlp& mlp, const at::Tensor& x) const {
  const std::string& activation = spec_.activation;
  const at::Tensor up = linear(mlp.up, x);
  if (!mlp.gate) return linear(mlp.down, activate(activation, up));
  const at::Tensor gate = linear(*mlp.gate, x);
  return linear(mlp.down,
                activation == "silu" ? ops::swiglu(gate, up) : activate(activation, gate).mul(up));
}

// An expert without tokens still runs, on no rows, so that its gradient is zero and not absent.
at::Tensor Decoder::experts(const Layout::Layer& layer, const at::Tensor& x,
                            LayerOutput& output) const {
  const std::int64_t per_token = spec_.experts_per_token;
  const at::Tensor tokens = x.flatten(0, 1);
  const at::Tensor probabilities =
      ops::linear(tokens, weights_[layer.router.value_or(0)]).softmax(1, at::kFloat);
  auto [shares, chosen] = probabilities.topk(per_token, 1);
  if (spec_.normalizes_shares) shares = shares.div(shares.sum(1, /*keepdim=*/true));
  output.router_probabilities = probabilities.sum(0);
  output.router_counts = chosen.flatten().cpu().bincount({}, spec_.experts);

  const at::Tensor by_expert = chosen.flatten().argsort(/*stable=*/true, 0);
  std::vector<at::Tensor> parts =
      tokens.index_select(0, by_expert.div(per_token, "floor"))
          .split_with_sizes(
              {output.router_counts.const_data_ptr<std::int64_t>(), layer.mlps.size()});
  for (std::size_t expert = 0; expert < parts.size(); ++expert)
    parts[expert] = mlp(layer.mlps[expert], parts[expert]);
  const at::Tensor by_token =
      at::cat(parts).index_select(0, by_expert.argsort()).unflatten(0, {-1, per_token});
  return by_token.mul(shares.to(x.scalar_type()).unsqueeze(2)).sum(1).view_as(x);
}

// This counts the tensors that autograd saves in the functions above, so it changes with them.
std::int64_t Decoder::bytes(const DecoderSpec& spec, const Load& load) {
  const std::int64_t width = spec.hidden_size;
  const std::int64_t queries = spec.heads * spec.head_dim;
  const bool expands_keys = load.on_gpu && load.element_bytes == 4;
  const std::int64_t keys = expands_keys ? queries : spec.key_heads * spec.head_dim;
  const std::int64_t tokens = load.sequences * load.length;

  // In elements per token. The two norms keep their inputs, and the next products their outputs.
  std::int64_t layer = 4 * width + 2 * (queries + keys);
  if (!spec.names.query_norm.empty()) layer += queries + keys;
  if (spec.residual_dropout > 0) layer += 2 * width;
  // The CPU's fused attention has no dropout, so all of the attention weights are kept.
  if (spec.attention_dropout > 0 && !load.on_gpu) layer += 3 * spec.heads * load.length;
  // Only the CPU has the fused SwiGLU, which does not keep the activation's output.
  const std::int64_t per_unit =
      !spec.is_gated() ? 2 : (!load.on_gpu && spec.activation == "silu" ? 3 : 4);
  const std::int64_t dense = layer + per_unit * spec.intermediate_size;
  const std::int64_t sparse =
      layer + spec.experts_per_token * (per_unit * spec.expert_size + 2 * width) + 2 * spec.experts;

  std::int64_t kept = 0;
  std::int64_t largest = 0;
  for (const bool has_experts : spec.has_experts) {
    kept += load.recomputes ? width : (has_experts ? sparse : dense);
    largest = std::max(largest, has_experts ? sparse : dense);
  }
  // A layer's backward pass makes about as much again as the layer kept.
  std::int64_t working = tokens * largest * load.element_bytes * (load.recomputes ? 2 : 1);
  // Deterministic attention on a GPU keeps an FP32 gradient of the queries for each multiprocessor.
  constexpr std::int64_t kMultiprocessors = 132;
  if (load.on_gpu)
    working += (kMultiprocessors + load.sequences * spec.heads) * load.length * spec.head_dim * 4;
  if (load.measures_logits)
    working = std::max(working, tokens * (2 * queries + spec.heads * kStrip) * 4);
  return tokens * (kept + 2 * width) * load.element_bytes +
         std::max(working, ops::head_loss_bytes(tokens, spec.vocab_size, width, load.element_bytes,
                                                load.on_gpu));
}

}  // namespace muond
