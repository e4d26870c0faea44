#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "models/decoder/decoder_layout.h"

namespace muond {

// The maths of a built-in model's stages, for sequences of one length. Autograd sees all of it.
class Decoder {
 public:
  struct LayerOutput {
    at::Tensor hidden;
    // With a router, by expert: the sum of its probability over the tokens, and its token count.
    at::Tensor router_probabilities;
    at::Tensor router_counts;
    // By head, if asked for.
    at::Tensor largest_logits;
  };

  // `layout` and `weights` outlive it. Dropout is on in `training`.
  Decoder(const DecoderLayout& layout, std::span<const at::Tensor> weights, std::int64_t length,
          bool training);

  [[nodiscard]] at::Tensor embed(const at::Tensor& tokens) const;
  [[nodiscard]] LayerOutput layer(int index, const at::Tensor& x, bool measure_logits) const;
  // Summed over the targets that are not negative.
  [[nodiscard]] at::Tensor loss(const at::Tensor& x, const at::Tensor& targets) const;

  // What a pass over `sequences` holds at its peak. A recomputed layer keeps only its input.
  struct Load {
    std::int64_t sequences;
    std::int64_t length;
    std::int64_t element_bytes;
    bool on_gpu;
    bool recomputes;
    bool measures_logits;
  };
  [[nodiscard]] static std::int64_t bytes(const DecoderSpec& spec, const Load& load);

 private:
  using Layout = DecoderLayout;

  [[nodiscard]] at::Tensor norm(const Layout::Norm& norm, const at::Tensor& x) const;
  [[nodiscard]] at::Tensor linear(const Layout::Linear& layer, const at::Tensor& x) const;
  [[nodiscard]] at::Tensor dropout(const at::Tensor& x, double probability) const;
  [[nodiscard]] at::Tensor attention(const Layout::Layer& layer, const at::Tensor& x,
                                     at::Tensor* largest_logits) const;
  [[nodiscard]] at::Tensor mlp(const Layout::Mlp& mlp, const at::Tensor& x) const;
  [[nodiscard]] at::Tensor experts(const Layout::Layer& layer, const at::Tensor& x,
                                   LayerOutput& output) const;

  const Layout& layout_;
  const DecoderSpec& spec_;
  std::span<const at::Tensor> weights_;
  bool training_;
  // [length, head_dim / 2]; undefined for learned positions.
  at::Tensor cos_;
  at::Tensor sin_;
};

}  // namespace muond
