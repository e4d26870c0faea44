#include "worker/model/llama.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/silu.h>

#include <nlohmann/json.hpp>

#include "common/json.h"

namespace muond {

// One forward pass: the weights, and the rotary tables that its layers share.
class Llama::Pass {
 public:
  Pass(const v1::Model& config, std::span<const at::Tensor> weights, std::int64_t length)
      : config_(config), weights_(weights) {
    const at::TensorOptions fp32 = weights.front().options().dtype(at::kFloat);
    const at::Tensor exponents = at::arange(0, config.head_dim(), 2, fp32).div(config.head_dim());
    const at::Tensor angles =
        at::arange(length, fp32).outer(at::pow(config.rope_theta(), exponents).reciprocal());
    const at::ScalarType type = weights.front().scalar_type();
    cos_ = at::cat({angles.cos(), angles.cos()}, 1).unsqueeze(1).to(type);
    signed_sin_ = at::cat({angles.sin().neg(), angles.sin()}, 1).unsqueeze(1).to(type);
  }

  [[nodiscard]] at::Tensor norm(int weight, const at::Tensor& x) const {
    return at::rms_norm(x, {config_.hidden_size()}, weights_[weight], config_.rms_norm_eps());
  }

  [[nodiscard]] at::Tensor attention(const Layer& layer, const at::Tensor& x) const {
    const auto heads = [&](const Linear& projection) {
      return linear(projection, x).unflatten(2, {-1, config_.head_dim()});
    };
    const at::Tensor mixed = at::scaled_dot_product_attention(
        rotate(heads(layer.query)).transpose(1, 2), rotate(heads(layer.key)).transpose(1, 2),
        heads(layer.value).transpose(1, 2), /*attn_mask=*/{}, /*dropout_p=*/0, /*is_causal=*/true,
        /*scale=*/{},
        /*enable_gqa=*/config_.num_key_value_heads() != config_.num_attention_heads());
    return linear(layer.output, mixed.transpose(1, 2).flatten(2));
  }

  [[nodiscard]] at::Tensor mlp(const Layer& layer, const at::Tensor& x) const {
    return linear(layer.down, at::silu(linear(layer.gate, x)).mul(linear(layer.up, x)));
  }

 private:
  [[nodiscard]] at::Tensor linear(const Linear& layer, const at::Tensor& x) const {
    return at::linear(x, weights_[layer.weight], layer.bias ? weights_[*layer.bias] : at::Tensor());
  }

  // Turns the pairs (i, i + head_dim / 2) of a [batch, length, heads, head_dim] tensor.
  [[nodiscard]] at::Tensor rotate(const at::Tensor& x) const {
    return x.mul(cos_).addcmul(x.roll(config_.head_dim() / 2, 3), signed_sin_);
  }

  const v1::Model& config_;
  std::span<const at::Tensor> weights_;
  at::Tensor cos_;
  at::Tensor signed_sin_;
};

Llama::Llama(v1::Model config) : config_(std::move(config)) {
  const std::int64_t width = config_.hidden_size();
  const std::int64_t inner = config_.intermediate_size();
  const std::int64_t queries = std::int64_t{config_.num_attention_heads()} * config_.head_dim();
  const std::int64_t keys = std::int64_t{config_.num_key_value_heads()} * config_.head_dim();

  embedding_ =
      declare("model.embed_tokens.weight", {config_.vocab_size(), width}, Role::kEmbedding);
  for (int index = 0; index < config_.num_hidden_layers(); ++index) {
    const std::string layer = "model.layers." + std::to_string(index);
    layers_.push_back({
        .attention_norm = declare(layer + ".input_layernorm.weight", {width}, Role::kNorm),
        .query =
            declare_linear(layer + ".self_attn.q_proj", queries, width, config_.attention_bias()),
        .key = declare_linear(layer + ".self_attn.k_proj", keys, width, config_.attention_bias()),
        .value = declare_linear(layer + ".self_attn.v_proj", keys, width, config_.attention_bias()),
        .output =
            declare_linear(layer + ".self_attn.o_proj", width, queries, config_.attention_bias()),
        .mlp_norm = declare(layer + ".post_attention_layernorm.weight", {width}, Role::kNorm),
        .gate = declare_linear(layer + ".mlp.gate_proj", inner, width, config_.mlp_bias()),
        .up = declare_linear(layer + ".mlp.up_proj", inner, width, config_.mlp_bias()),
        .down = declare_linear(layer + ".mlp.down_proj", width, inner, config_.mlp_bias()),
    });
  }
  final_norm_ = declare("model.norm.weight", {width}, Role::kNorm);
  if (config_.tie_word_embeddings()) {
    head_ = embedding_;
    parameters_[head_].aliases.emplace_back("lm_head.weight");
  } else {
    head_ = declare("lm_head.weight", {config_.vocab_size(), width}, Role::kHead);
  }
}

int Llama::declare(std::string name, std::vector<std::int64_t> shape, Role role) {
  parameters_.push_back({std::move(name), std::move(shape), role, {}});
  return static_cast<int>(parameters_.size()) - 1;
}

Llama::Linear Llama::declare_linear(const std::string& name, std::int64_t outputs,
                                    std::int64_t inputs, bool bias) {
  Linear linear{declare(name + ".weight", {outputs, inputs}, Role::kHidden), std::nullopt};
  if (bias) linear.bias = declare(name + ".bias", {outputs}, Role::kBias);
  return linear;
}

at::Tensor Llama::logits(std::span<const at::Tensor> weights, const at::Tensor& tokens) const {
  const Pass pass(config_, weights, tokens.size(1));
  at::Tensor x = at::embedding(weights[embedding_], tokens);
  for (const Layer& layer : layers_) {
    x = x.add(pass.attention(layer, pass.norm(layer.attention_norm, x)));
    x = x.add(pass.mlp(layer, pass.norm(layer.mlp_norm, x)));
  }
  return at::linear(pass.norm(final_norm_, x), weights[head_]);
}

std::string Llama::hugging_face_config() const {
  nlohmann::json config = nlohmann::json::parse(to_json(config_));
  config.erase("type");
  config["model_type"] = "llama";
  config["architectures"] = {"LlamaForCausalLM"};
  config["dtype"] = "float32";
  // Every byte is text, so none may stop generation.
  config["bos_token_id"] = nullptr;
  config["eos_token_id"] = nullptr;
  return config.dump(2) + "\n";
}

}  // namespace muond
