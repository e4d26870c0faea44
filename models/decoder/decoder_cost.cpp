#include "models/decoder/decoder_cost.h"

#include "models/decoder/ops.h"

namespace muond {

// This counts the tensors that autograd saves in decoder.cpp, so it changes with that.
std::int64_t decoder_pass_bytes(const DecoderSpec& spec, const DecoderLoad& load) {
  const std::int64_t width = spec.hidden_size;
  const std::int64_t queries = spec.heads * spec.head_dim;
  const bool expands_keys = load.on_gpu && load.element_bytes == 4;
  const std::int64_t keys = expands_keys ? queries : spec.key_heads * spec.head_dim;
  const std::int64_t tokens = load.sequences * load.length;

  // In elements per token. The two norms keep their inputs, and the next matmuls their outputs.
  std::int64_t layer = 4 * width + 2 * (queries + keys);
  if (!spec.names.query_norm.empty()) layer += queries + keys;
  if (spec.latent)
    layer += 2 * (spec.latent->query_rank + spec.latent->rank) + spec.heads * spec.latent->values;
  if (spec.residual_dropout > 0) layer += 2 * width;
  // The CPU's fused attention has no dropout, so all of the attention weights are kept.
  if (spec.attention_dropout > 0 && !load.on_gpu) layer += 3 * spec.heads * load.length;
  // The fused SwiGLU does not keep the activation's output.
  const std::int64_t per_unit =
      !spec.is_gated() ? 2 : (!spec.has_plain_kernels && spec.activation == "silu" ? 3 : 4);
  const std::int64_t dense = layer + per_unit * spec.intermediate_size;
  const std::int64_t sparse = layer +
                              spec.experts_per_token * (per_unit * spec.expert_size + 2 * width) +
                              2 * spec.experts + per_unit * spec.shared_experts * spec.expert_size;

  std::int64_t kept = 0;
  std::int64_t largest = 0;
  for (const bool has_experts : spec.has_experts) {
    kept += load.recomputes ? width : (has_experts ? sparse : dense);
    largest = std::max(largest, has_experts ? sparse : dense);
  }
  // A layer's backward pass makes about as much again as the layer kept.
  std::int64_t working = tokens * largest * load.element_bytes * (load.recomputes ? 2 : 1);
  // A grouped matmul gives the gradient of all experts' gate and up matrices in BF16 first.
  if (load.on_gpu) working += 2 * spec.experts * spec.expert_size * width * load.element_bytes;
  // Deterministic attention on a GPU keeps an FP32 gradient of the queries for each multiprocessor.
  constexpr std::int64_t kMultiprocessors = 132;
  if (load.on_gpu)
    working += (kMultiprocessors + load.sequences * spec.heads) * load.length * spec.head_dim * 4;
  if (load.measures_logits && (load.on_gpu || spec.attention_dropout > 0))
    working = std::max(working, tokens * (2 * queries + spec.heads * ops::kLogitStrip) * 4);
  return tokens * (kept + 2 * width) * load.element_bytes +
         std::max(working, ops::head_loss_bytes(tokens, spec.vocab_size, width, load.element_bytes,
                                                load.on_gpu, spec.has_plain_kernels));
}

double decoder_flops_per_token(const DecoderLayout& layout, std::span<const at::Tensor> weights,
                               std::int64_t length) {
  const auto of_matrix = [&](const std::optional<int> index) {
    if (!index) return 0.0;
    return static_cast<double>(weights[*index].numel() * (weights[*index].requires_grad() ? 6 : 4));
  };
  const auto of_linear = [&](const DecoderLayout::Linear& projection) {
    return of_matrix(projection.weight) + of_matrix(projection.lora_a) +
           of_matrix(projection.lora_b);
  };
  const auto of_mlp = [&](const DecoderLayout::Mlp& mlp) {
    return (mlp.gate ? of_linear(*mlp.gate) : 0) + of_linear(mlp.up) + of_linear(mlp.down);
  };
  const DecoderSpec& spec = layout.spec;
  // Of a query and a value.
  const std::int64_t head_widths =
      spec.latent ? spec.latent->plain + spec.latent->rotary + spec.latent->values
                  : 2 * spec.head_dim;
  double flops = of_matrix(layout.head);
  for (const DecoderLayout::Layer& layer : layout.layers) {
    for (const DecoderLayout::Linear& projection : layer.qkv) flops += of_linear(projection);
    if (const std::optional<DecoderLayout::Latent>& latent = layer.latent)
      flops += of_linear(latent->up) + (latent->query_up ? of_linear(*latent->query_up) : 0);
    if (layer.shared) flops += of_mlp(*layer.shared);
    flops += static_cast<double>(3 * length * spec.heads * head_widths) + of_linear(layer.output) +
             of_matrix(layer.router);
    const double share = layer.router ? static_cast<double>(spec.experts_per_token) /
                                            static_cast<double>(spec.experts)
                                      : 1;
    for (const DecoderLayout::Mlp& mlp : layer.mlps) flops += share * of_mlp(mlp);
  }
  return flops;
}

}  // namespace muond
