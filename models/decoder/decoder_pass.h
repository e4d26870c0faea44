#pragma once

#include "models/data/token_dataset.h"
#include "models/decoder/decoder_layout.h"
#include "models/workloads.h"

namespace muond {

// Notes in the result of a training pass with experts: their tokens, as [layers with experts,
// experts], and a number if a loss balances them.
inline constexpr const char* kExpertCounts = "expert_counts";
inline constexpr const char* kBalancingLoss = "balancing_loss";

// Trains if the pass has sums, and else validates. Each stage has an autograd graph of its own, so
// that its weights may leave memory between its two halves, or its graph be dropped and made again.
[[nodiscard]] PassResult run_decoder(const LanguageSpec& spec, const DecoderLayout& layout,
                                     const TokenBatch& batch, Pass& pass);

// See Workload::serve_experts.
void serve_decoder(const LanguageSpec& spec, const DecoderLayout& layout, Pass& pass);

// The likeliest token to follow these.
[[nodiscard]] std::int64_t predict_token(const DecoderLayout& layout,
                                         std::span<const std::int64_t> tokens, Pass& pass);

}  // namespace muond
