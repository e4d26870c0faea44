#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "models/decoder/decoder_layout.h"

namespace muond {

// What a pass over `sequences` holds at its peak. A recomputed layer keeps only its input.
struct DecoderLoad {
  std::int64_t sequences;
  std::int64_t length;
  std::int64_t element_bytes;
  bool on_gpu;
  bool recomputes;
  bool measures_logits;
};
[[nodiscard]] std::int64_t decoder_pass_bytes(const DecoderSpec& spec, const DecoderLoad& load);

// The matmuls of a token's forward and backward pass, without what is recomputed. Causal attention
// counts as half, and a weight that does not require a gradient gets none.
[[nodiscard]] double decoder_flops_per_token(const DecoderLayout& layout,
                                             std::span<const at::Tensor> weights,
                                             std::int64_t length);

}  // namespace muond
