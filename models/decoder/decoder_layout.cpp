#include "models/decoder/decoder_layout.h"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>

#include "core/base/fail.h"

namespace muond {

using Kind = DecoderLayout::Start::Kind;

DecoderLayout::DecoderLayout(v1::Model resolved)
    : config(std::move(resolved)), target_is_used_(config.lora().targets_size()) {
  const std::int64_t width = config.hidden_size();
  stages.emplace_back();
  embedding = declare_normal(is_gpt2() ? "transformer.wte.weight" : "model.embed_tokens.weight",
                             {config.vocab_size(), width}, Role::kEmbedding);
  if (is_gpt2()) {
    positions = declare_normal("transformer.wpe.weight", {config.max_position_embeddings(), width},
                               Role::kEmbedding);
  }
  for (int index = 0; index < config.num_hidden_layers(); ++index) {
    stages.emplace_back();
    layers.push_back(is_gpt2() ? declare_gpt2_layer(index) : declare_llama_layer(index));
  }
  stages.emplace_back();
  final_norm = declare_norm(is_gpt2() ? "transformer.ln_f" : "model.norm", width);
  if (config.tie_word_embeddings()) {
    head = stages.back().emplace_back(embedding);
    parameters[head].aliases.emplace_back("lm_head.weight");
  } else {
    head = declare_normal("lm_head.weight", {config.vocab_size(), width}, Role::kHead);
  }

  for (int index = 0; index < std::ssize(target_is_used_); ++index) {
    if (target_is_used_[index]) continue;
    fail(ErrorKind::kInvalid,
         "model.lora.targets: {} is the end of no hidden linear layer's name, such as {}",
         config.lora().targets(index), is_gpt2() ? "c_attn or mlp.c_fc" : "q_proj or mlp.up_proj");
  }
}

std::int64_t DecoderLayout::padding_token() const {
  if (!config.has_pad_token_id() || is_gpt2()) return -1;
  return (config.pad_token_id() + config.vocab_size()) % config.vocab_size();
}

int DecoderLayout::declare(std::string name, std::vector<std::int64_t> shape, Role role,
                           Start start) {
  parameters.push_back({.name = std::move(name),
                        .shape = std::move(shape),
                        .role = role,
                        .frozen = config.has_lora() && !start.is_adapter});
  starts.push_back(start);
  return stages.back().emplace_back(static_cast<int>(parameters.size()) - 1);
}

int DecoderLayout::declare_normal(std::string name, std::vector<std::int64_t> shape, Role role) {
  return declare(std::move(name), std::move(shape), role,
                 {Kind::kNormal, config.initializer_range()});
}

DecoderLayout::Norm DecoderLayout::declare_norm(const std::string& name, std::int64_t width) {
  Norm norm{declare(name + ".weight", {width}, Role::kNorm, {Kind::kConstant, 1})};
  if (is_gpt2()) norm.bias = declare(name + ".bias", {width}, Role::kBias, {});
  return norm;
}

bool DecoderLayout::is_lora_target(const std::string& module) {
  bool matches = config.has_lora() && config.lora().targets().empty();
  for (int index = 0; const std::string& target : config.lora().targets()) {
    if (fnmatch(("*." + target).c_str(), ("." + module).c_str(), 0) == 0) {
      target_is_used_[index] = matches = true;
    }
    ++index;
  }
  return matches;
}

DecoderLayout::Linear DecoderLayout::declare_linear(const std::string& name, std::int64_t outputs,
                                                    std::int64_t inputs, bool bias,
                                                    const std::vector<std::int64_t>& blocks) {
  Linear linear{declare_normal(name + ".weight", {outputs, inputs}, Role::kHidden)};
  parameters.back().blocks = blocks;
  starts.back().is_stored_transposed = is_gpt2();
  if (bias) linear.bias = declare(name + ".bias", {outputs}, Role::kBias, {});
  if (!is_lora_target(name)) return linear;

  const std::int64_t rank = config.lora().rank();
  linear.lora_a = declare(name + ".lora_A.weight", {rank, inputs}, Role::kHidden,
                          {Kind::kUniform, 1 / std::sqrt(static_cast<double>(inputs)), true});
  linear.lora_b =
      declare(name + ".lora_B.weight", {outputs, rank}, Role::kHidden, {.is_adapter = true});
  parameters.back().blocks = blocks;
  adapted.push_back(linear);
  return linear;
}

DecoderLayout::Mlp DecoderLayout::declare_gated_mlp(const std::string& name, std::int64_t inner) {
  const std::int64_t width = config.hidden_size();
  return {declare_linear(name + ".gate_proj", inner, width, config.mlp_bias()),
          declare_linear(name + ".up_proj", inner, width, config.mlp_bias()),
          declare_linear(name + ".down_proj", width, inner, config.mlp_bias())};
}

DecoderLayout::Layer DecoderLayout::declare_llama_layer(int index) {
  const std::string name = fmt::format("model.layers.{}.", index);
  const std::int64_t width = config.hidden_size();
  const std::int64_t queries = config.num_attention_heads() * head_dim();
  const std::int64_t keys = key_heads() * head_dim();
  const bool qkv_bias = config.attention_bias() || config.type() == "qwen2";

  Layer layer;
  layer.attention_norm = declare_norm(name + "input_layernorm", width);
  layer.qkv = {declare_linear(name + "self_attn.q_proj", queries, width, qkv_bias),
               declare_linear(name + "self_attn.k_proj", keys, width, qkv_bias),
               declare_linear(name + "self_attn.v_proj", keys, width, qkv_bias)};
  if (config.type().starts_with("qwen3")) {
    layer.query_norm = declare_norm(name + "self_attn.q_norm", head_dim());
    layer.key_norm = declare_norm(name + "self_attn.k_norm", head_dim());
  }
  layer.output = declare_linear(name + "self_attn.o_proj", width, queries, config.attention_bias());
  layer.mlp_norm = declare_norm(name + "post_attention_layernorm", width);

  if (config.num_experts() == 0 || (index + 1) % config.decoder_sparse_step() != 0 ||
      std::ranges::count(config.mlp_only_layers(), index) > 0) {
    layer.mlps = {declare_gated_mlp(name + "mlp", config.intermediate_size())};
    return layer;
  }
  layer.router =
      declare_normal(name + "mlp.gate.weight", {config.num_experts(), width}, Role::kRouter);
  for (int expert = 0; expert < config.num_experts(); ++expert) {
    layer.mlps.push_back(declare_gated_mlp(fmt::format("{}mlp.experts.{}", name, expert),
                                           config.moe_intermediate_size()));
  }
  return layer;
}

DecoderLayout::Layer DecoderLayout::declare_gpt2_layer(int index) {
  const std::string name = fmt::format("transformer.h.{}.", index);
  const std::int64_t width = config.hidden_size();
  const std::int64_t inner = config.intermediate_size();

  Layer layer;
  layer.attention_norm = declare_norm(name + "ln_1", width);
  layer.qkv = {declare_linear(name + "attn.c_attn", 3 * width, width, true, {width, width, width})};
  layer.output = declare_linear(name + "attn.c_proj", width, width, true);
  layer.mlp_norm = declare_norm(name + "ln_2", width);
  layer.mlps = {{std::nullopt, declare_linear(name + "mlp.c_fc", inner, width, true),
                 declare_linear(name + "mlp.c_proj", width, inner, true)}};
  // What is added to the residual stream starts smaller with depth.
  for (const int weight : {layer.output.weight, layer.mlps.front().down.weight}) {
    starts[weight].size /= std::sqrt(2.0 * config.num_hidden_layers());
  }
  return layer;
}

}  // namespace muond
