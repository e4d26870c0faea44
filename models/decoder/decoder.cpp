#include "models/decoder/decoder.h"

#include <ATen/core/functional.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/silu.h>

#include <numbers>

#include "core/kernels/staging.h"

namespace muond {
namespace {

at::Tensor rotary_frequencies(const DecoderSpec& spec) {
  const std::int64_t turned = spec.rotary_width();
  const at::Tensor exponents = at::arange(0, turned, 2, at::kFloat).div(turned);
  at::Tensor frequencies = at::pow(spec.rope_theta, exponents).reciprocal();
  if (!spec.rope_scaling) return frequencies;
  const DecoderSpec::RopeScaling& scaling = *spec.rope_scaling;
  at::Tensor slowed = frequencies.div(scaling.factor);
  using Rule = DecoderSpec::RopeScaling::Rule;
  if (scaling.rule == Rule::kLinear) return slowed;
  const double turns_per_frequency =
      static_cast<double>(scaling.original_length) / (2 * std::numbers::pi);
  if (scaling.rule == Rule::kLlama3) {
    return slowed.lerp(frequencies, frequencies.mul(turns_per_frequency)
                                        .sub(scaling.few_turns)
                                        .div(scaling.many_turns - scaling.few_turns)
                                        .clamp(0, 1));
  }
  // YaRN's ramp is linear in a frequency's number, not in its turns.
  const auto width = static_cast<double>(turned);
  const auto number_with = [&](double turns) {
    return width / 2 * std::log(turns_per_frequency / turns) / std::log(spec.rope_theta);
  };
  const double fast = number_with(scaling.many_turns);
  const double slow = number_with(scaling.few_turns);
  const double first = std::max(0.0, scaling.truncates ? std::floor(fast) : fast);
  const double last = std::min(width - 1, scaling.truncates ? std::ceil(slow) : slow);
  return frequencies.lerp(slowed, at::arange(turned / 2, at::kFloat)
                                      .sub(first)
                                      .div(last == first ? 0.001 : last - first)
                                      .clamp(0, 1));
}

at::Tensor activate(const std::string& name, const at::Tensor& x) {
  if (name == "silu") return at::silu(x);
  return name == "relu" ? x.relu() : at::gelu(x, name == "gelu" ? "none" : "tanh");
}

}  // namespace

Decoder::Decoder(const DecoderLayout& layout, const Pass& pass, std::int64_t length,
                 std::vector<std::int64_t> parts)
    : layout_(layout),
      spec_(layout.spec),
      weights_(pass.weights),
      sums_(pass.sums),
      is_joined_(pass.is_joined),
      router_biases_(pass.step.buffers),
      group_(pass.group),
      reach_(ops::Reach::in_parts(std::move(parts), weights_.front().device())) {
  if (group_ != nullptr) anchor_ = at::empty({0}).set_requires_grad(true);
  reach_.is_plain = spec_.has_plain_kernels;
  const at::Device device = weights_.front().device();
  const at::Tensor positions = at::arange(length, at::kLong);
  if (!reach_.parts.empty()) {
    for (at::Tensor& part : positions.split_with_sizes(reach_.parts))
      at::arange_out(part, part.size(0));
  }
  positions_ = send_to(device, positions);
  if (layout.positions) return;
  const at::Tensor angles =
      positions_.to(at::kFloat).outer(send_to(device, rotary_frequencies(spec_)));
  const double factor = spec_.rope_scaling ? spec_.rope_scaling->attention_factor : 1;
  cos_ = angles.cos().mul_(factor);
  sin_ = angles.sin().mul_(factor);
}

at::Tensor Decoder::embed(const at::Tensor& tokens) const {
  at::Tensor x = ops::embed(tokens, matrix(layout_.embedding), spec_.padding_token);
  if (layout_.positions) x = x.add(weights_[*layout_.positions].index_select(0, positions_));
  return dropout(x, spec_.embedding_dropout);
}

Decoder::LayerOutput Decoder::layer(int index, const at::Tensor& x, bool measure_logits) const {
  const DecoderLayout::Layer& layer = layout_.layers[index];
  LayerOutput output;
  const at::Tensor attended = attention(index, norm(layer.attention_norm, x),
                                        measure_logits ? &output.largest_logits : nullptr);
  const at::Tensor middle = add_linear(x, layer.output, attended);
  const at::Tensor normed = norm(layer.mlp_norm, middle);
  const DecoderLayout::Mlp& mlp = layer.mlps.front();
  output.hidden = layer.router
                      ? middle.add(dropout(experts(layer, normed, output), spec_.residual_dropout))
                      : add_linear(middle, mlp.down, activations(mlp, normed));
  return output;
}

at::Tensor Decoder::loss(const at::Tensor& x, const at::Tensor& targets,
                         const at::Tensor& places) const {
  const at::Tensor scored = places.defined() ? x.index_select(1, places) : x;
  return ops::head_loss(norm(layout_.final_norm, scored).flatten(0, 1), matrix(layout_.head),
                        targets.flatten());
}

at::Tensor Decoder::last_logits(const at::Tensor& x) const {
  return ops::linear(norm(layout_.final_norm, x.narrow(1, -1, 1)), matrix(layout_.head));
}

ops::Weight Decoder::matrix(int parameter) const {
  const at::Tensor& values = weights_[parameter];
  return {values, !sums_.empty() && values.requires_grad() ? &sums_[parameter] : nullptr,
          spec_.has_plain_kernels};
}

std::vector<ops::Weight> Decoder::matrices(const std::vector<int>& parameters) const {
  return c10::fmap(parameters, [&](int parameter) { return matrix(parameter); });
}

at::Tensor Decoder::norm(const DecoderLayout::Norm& norm, const at::Tensor& x) const {
  if (!norm.bias) return ops::rms_norm(x, weights_[norm.weight], spec_.norm_eps);
  return at::layer_norm(x, {x.size(-1)}, weights_[norm.weight], weights_[*norm.bias],
                        spec_.norm_eps);
}

std::vector<at::Tensor> Decoder::linears(std::span<const DecoderLayout::Linear> layers,
                                         const at::Tensor& x) const {
  // All matmuls of `x` go through one operator, which adds up its gradient as it goes.
  const bool adapters_share_x = !spec_.lora || spec_.lora->dropout == 0 || sums_.empty();
  std::vector<ops::Weight> factors;
  for (const DecoderLayout::Linear& layer : layers) factors.push_back(matrix(layer.weight));
  for (const DecoderLayout::Linear& layer : layers) {
    if (layer.lora_a && adapters_share_x) factors.push_back(matrix(*layer.lora_a));
  }
  const std::optional<int> bias = layers.front().bias;
  const bool adds_bias = factors.size() == 1 && bias;
  std::vector<at::Tensor> results =
      adds_bias ? std::vector{ops::linear(x, factors.front(), weights_[*bias])}
                : ops::linears(x, std::move(factors));
  for (std::size_t index = 0, next = layers.size(); const DecoderLayout::Linear& layer : layers) {
    at::Tensor& y = results[index++];
    if (layer.bias && !adds_bias) y = y.add(weights_[*layer.bias]);
    if (!layer.lora_a || !layer.lora_b) continue;
    const at::Tensor narrow =
        adapters_share_x ? results[next++]
                         : ops::linear(dropout(x, spec_.lora->dropout), matrix(*layer.lora_a));
    y = ops::linear(narrow.mul(layout_.lora_scale()), matrix(*layer.lora_b), y);
  }
  results.resize(layers.size());
  return results;
}

at::Tensor Decoder::add_linear(const at::Tensor& stream, const DecoderLayout::Linear& layer,
                               const at::Tensor& x) const {
  if (!layer.bias && !layer.lora_a && spec_.residual_dropout == 0)
    return ops::linear(x, matrix(layer.weight), stream);
  return stream.add(dropout(linears({&layer, 1}, x).front(), spec_.residual_dropout));
}

at::Tensor Decoder::dropout(const at::Tensor& x, double probability) const {
  return !sums_.empty() && probability > 0 ? at::dropout(x, probability, /*train=*/true) : x;
}

at::Tensor Decoder::attention(int index, const at::Tensor& x, at::Tensor* largest_logits) const {
  const DecoderLayout::Layer& layer = layout_.layers[index];
  if (layer.latent) return latent_attention(layer, x, largest_logits);
  std::vector<at::Tensor> qkv = linears(layer.qkv, x);
  if (qkv.size() == 1)
    qkv = ops::split(qkv.front(), layout_.parameters[layer.qkv.front().weight].blocks);
  for (at::Tensor& heads : qkv) heads = heads.unflatten(2, {-1, spec_.head_dim});
  if (layer.query_norm) qkv[0] = norm(*layer.query_norm, qkv[0]);
  if (layer.key_norm) qkv[1] = norm(*layer.key_norm, qkv[1]);
  if (cos_.defined()) {
    const auto rotate = spec_.has_plain_kernels ? ops::plain::rotate : ops::rotate;
    std::ranges::move(rotate(qkv[0], qkv[1], cos_, sin_), qkv.begin());
  }
  return ops::attend(qkv[0], qkv[1], qkv[2], sums_.empty() ? 0 : spec_.attention_dropout,
                     largest_logits, reach_.within(spec_.windows[index]))
      .flatten(2);
}

at::Tensor Decoder::activations(const DecoderLayout::Mlp& mlp, const at::Tensor& x) const {
  if (!mlp.gate) return activate(spec_.activation, linears({&mlp.up, 1}, x).front());
  const std::vector<at::Tensor> both = linears(std::array{*mlp.gate, mlp.up}, x);
  return gated(both[0], both[1]);
}

at::Tensor Decoder::gated(const at::Tensor& gate, const at::Tensor& up) const {
  return spec_.activation == "silu" && !spec_.has_plain_kernels
             ? ops::swiglu(gate, up)
             : activate(spec_.activation, gate).mul(up);
}

}  // namespace muond
