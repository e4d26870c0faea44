#pragma once

#include "models/workload.h"

namespace muond {

// The note in which a pass leaves its largest attention logits.
inline constexpr const char* kLargestLogits = "largest_logits";

// Collective. The largest of those notes over all passes of all ranks, in FP32. `device` has them.
[[nodiscard]] at::Tensor largest_logits(std::span<const PassResult> passes, at::IntArrayRef shape,
                                        at::Device device, Communicator& comm);

// The factor on a head's queries, and again on its keys, that brings its logit down to `threshold`.
[[nodiscard]] inline at::Tensor qk_clip_factor(const at::Tensor& logits, double threshold) {
  return logits.div(threshold).clamp_min(1).rsqrt();
}

}  // namespace muond
