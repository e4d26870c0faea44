#pragma once

#include <torch/headeronly/macros/Macros.h>
#include <torch/headeronly/util/BFloat16.h>

#include <cstdint>

namespace muond::ops {

// Causal attention in BF16 on Hopper, for heads of 64 or 128. One thread block makes each row of
// each result, in a fixed order, so the backward pass repeats its bits and needs no workspace.
struct AttentionOp {
  // [tokens, heads * width], on 16-byte boundaries.
  struct Heads {
    c10::BFloat16* data;
    std::int64_t row_stride;
  };

  // What the passes keep of one query of one head.
  struct Note {
    // The base-2 logarithm of the softmax's denominator.
    float log_sum;
    // The forward pass leaves the largest dot product with a key here. The backward pass replaces
    // it by the dot product of the output with its gradient.
    float dot;
  };

  // Each part's notes start at a multiple of this, and fill whole runs of it.
  static constexpr int kNoteRun = 64;
  [[nodiscard]] C10_HOST_DEVICE static int first_note(int first_token, int part) {
    return (first_token / kNoteRun + part) * kNoteRun;
  }
  [[nodiscard]] C10_HOST_DEVICE int notes_per_head() const { return first_note(tokens, parts); }

  int tokens;
  // A query attends within its part. If `starts` is null, all parts have the longest's length.
  int parts;
  int longest;
  const std::int32_t* starts;
  // A query attends to this many keys at most. It is not above `longest`.
  int window;
  int heads;
  int key_heads;
  int width;
  Heads queries;
  Heads keys;
  Heads values;
  Heads output;
  // [heads, notes_per_head()]
  Note* notes;
  // These make it the backward pass, which reads the first and writes the others.
  Heads of_output;
  Heads of_queries;
  Heads of_keys;
  Heads of_values;
};

}  // namespace muond::ops
