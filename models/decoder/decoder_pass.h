#pragma once

#include "models/data/token_dataset.h"
#include "models/decoder/decoder_layout.h"
#include "models/workloads.h"

namespace muond {

// The notes in a pass's figures: [layers, heads] if they were measured, and a number with experts.
inline constexpr const char* kLargestLogits = "largest_logits";
inline constexpr const char* kBalancingLoss = "balancing_loss";

struct DecoderPassOptions {
  // The micro-batch's number in the run; none for validation.
  std::optional<std::int64_t> training_index;
  bool measure_logits = false;
  double data_ms = 0;
};

// Each stage has an autograd graph of its own, so that its weights may leave memory between its two
// halves, or its graph be dropped and made again. `spec`, `layout` and `weights` outlive the pass.
[[nodiscard]] std::unique_ptr<Pass> make_decoder_pass(const LanguageSpec& spec,
                                                      const DecoderLayout& layout,
                                                      std::span<const at::Tensor> weights,
                                                      const TokenBatch& batch,
                                                      DecoderPassOptions options);

}  // namespace muond
