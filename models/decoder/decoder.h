#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "models/decoder/decoder_layout.h"
#include "models/decoder/expert_ops.h"
#include "models/workload.h"

namespace muond {

// The maths of a built-in model's stages, for one batch.
class Decoder {
 public:
  struct LayerOutput {
    at::Tensor hidden;
    // With a router, by expert: its token count, and unless a bias balances them, the sum of its
    // probability over the tokens.
    at::Tensor router_probabilities;
    at::Tensor router_counts;
    // By head, if asked for.
    at::Tensor largest_logits;
  };

  // The arguments outlive it. The matrices' gradients go into the pass's sums, and the others
  // through autograd. Without sums it does not train, and has no dropout. With `parts`, the batch
  // is one sequence of `length`, in parts of these lengths that each start at position 0.
  Decoder(const DecoderLayout& layout, const Pass& pass, std::int64_t length,
          std::vector<std::int64_t> parts);

  [[nodiscard]] at::Tensor embed(const at::Tensor& tokens) const;
  [[nodiscard]] LayerOutput layer(int index, const at::Tensor& x, bool measure_logits) const;
  // Summed over the targets that are not negative. If `places` is defined, the targets are those of
  // only these places in the flat batch.
  [[nodiscard]] at::Tensor loss(const at::Tensor& x, const at::Tensor& targets,
                                const at::Tensor& places) const;
  // Of the last place of one sequence.
  [[nodiscard]] at::Tensor last_logits(const at::Tensor& x) const;

  // For a rank without a batch: multiplies its group's tokens by its experts of a layer. The result
  // has no rows.
  [[nodiscard]] at::Tensor serve_experts(int index) const;
  // With experts across ranks, a layer's backward pass must ask for its gradient, which is none.
  [[nodiscard]] const at::Tensor& anchor() const { return anchor_; }

 private:
  [[nodiscard]] ops::Weight matrix(int parameter) const;
  [[nodiscard]] std::vector<ops::Weight> matrices(const std::vector<int>& parameters) const;
  [[nodiscard]] at::Tensor norm(const DecoderLayout::Norm& norm, const at::Tensor& x) const;
  // The layers' results for one input.
  [[nodiscard]] std::vector<at::Tensor> linears(std::span<const DecoderLayout::Linear> layers,
                                                const at::Tensor& x) const;
  // The layer's result after dropout, added to the residual stream.
  [[nodiscard]] at::Tensor add_linear(const at::Tensor& stream, const DecoderLayout::Linear& layer,
                                      const at::Tensor& x) const;
  [[nodiscard]] at::Tensor dropout(const at::Tensor& x, double probability) const;
  // These three stop before the block's last linear layer.
  [[nodiscard]] at::Tensor attention(int index, const at::Tensor& x,
                                     at::Tensor* largest_logits) const;
  [[nodiscard]] at::Tensor latent_attention(const DecoderLayout::Layer& layer, const at::Tensor& x,
                                            at::Tensor* largest_logits) const;
  [[nodiscard]] at::Tensor activations(const DecoderLayout::Mlp& mlp, const at::Tensor& x) const;
  [[nodiscard]] at::Tensor gated(const at::Tensor& gate, const at::Tensor& up) const;
  [[nodiscard]] at::Tensor experts(const DecoderLayout::Layer& layer, const at::Tensor& x,
                                   LayerOutput& output) const;
  // Both give each token's experts' weights, and then their numbers.
  using Choice = std::tuple<at::Tensor, at::Tensor>;
  [[nodiscard]] Choice choose_by_softmax(int router, const at::Tensor& tokens,
                                         LayerOutput& output) const;
  [[nodiscard]] Choice choose_with_bias(int router, const at::Tensor& bias,
                                        const at::Tensor& tokens) const;
  [[nodiscard]] bool has_stacked_experts(const DecoderLayout::Layer& layer) const;
  // These take the rows sorted by expert, and give their results. The first takes `counts` for all
  // experts, wherever those lie. The others take them for those from `first` on.
  [[nodiscard]] at::Tensor through_experts(const DecoderLayout::Layer& layer,
                                           const at::Tensor& rows, const at::Tensor& counts) const;
  [[nodiscard]] at::Tensor experts_in_turn(const DecoderLayout::Layer& layer, int first,
                                           const at::Tensor& rows,
                                           const at::Tensor& counts_on_host) const;
  [[nodiscard]] at::Tensor experts_at_once(const DecoderLayout::Layer& layer, int first,
                                           const at::Tensor& rows, const at::Tensor& counts) const;

  const DecoderLayout& layout_;
  const DecoderSpec& spec_;
  std::span<const at::Tensor> weights_;
  std::span<at::Tensor> sums_;
  std::span<const std::uint8_t> is_joined_;
  std::span<const at::Tensor> router_biases_;
  ExpertGroup* group_;
  at::Tensor anchor_;
  ops::Reach reach_;
  // [length], on the device.
  at::Tensor positions_;
  // [length, half the rotary width]; undefined for learned positions.
  at::Tensor cos_;
  at::Tensor sin_;
};

}  // namespace muond
