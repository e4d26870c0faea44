#pragma once

#include "models/data/token_dataset.h"
#include "models/decoder/decoder_layout.h"
#include "models/workload.h"

namespace muond {

struct DecoderPassOptions {
  // The micro-batch's number in the run; none for validation.
  std::optional<std::int64_t> training_index;
  bool measure_logits = false;
  double data_ms = 0;
};

// Each stage has an autograd graph of its own, so that its weights may leave memory between its two
// halves, or its graph be dropped and made again. `job`, `layout` and `weights` outlive the pass.
[[nodiscard]] std::unique_ptr<Pass> make_decoder_pass(const v1::Job& job,
                                                      const DecoderLayout& layout,
                                                      std::span<const at::Tensor> weights,
                                                      const TokenBatch& batch,
                                                      DecoderPassOptions options);

}  // namespace muond
