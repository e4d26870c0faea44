#pragma once

#include <ATen/core/Tensor.h>

#include "models/data/data_spec.h"

// The decoder's operators. On the CPU each is one pass over memory with a backward pass of its own.
// Elsewhere it is its namesake in `plain`, which tests also hold it against.
namespace muond::ops {

// x W'.
[[nodiscard]] at::Tensor linear(const at::Tensor& x, const at::Tensor& weight);

// Over the last dimension.
[[nodiscard]] at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, double eps);

// Turns the pairs (i, i + n / 2) of a [batch, length, heads, n] tensor by [length, n / 2] FP32
// tables.
[[nodiscard]] at::Tensor rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin);

// Causal attention. All are [batch, length, heads, n], and query heads may share a key head. With
// `dropout` it is the plain form on the CPU too.
[[nodiscard]] at::Tensor attend(const at::Tensor& queries, const at::Tensor& keys,
                                const at::Tensor& values, double dropout);

// silu(gate) * up.
[[nodiscard]] at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up);

// The FP32 cross-entropy of the logits x W', summed over the targets that are not kNoTarget. On any
// device it holds only one chunk of logits at a time.
[[nodiscard]] at::Tensor head_loss(const at::Tensor& x, const at::Tensor& weight,
                                   const at::Tensor& targets);

// What `head_loss` holds at its peak, beside the weight's FP32 gradient.
[[nodiscard]] std::int64_t head_loss_bytes(std::int64_t rows, std::int64_t vocab_size,
                                           std::int64_t width, std::int64_t element_bytes,
                                           bool on_gpu);

namespace plain {

[[nodiscard]] at::Tensor linear(const at::Tensor& x, const at::Tensor& weight);
[[nodiscard]] at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, double eps);
[[nodiscard]] at::Tensor rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin);
[[nodiscard]] at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up);
[[nodiscard]] at::Tensor attend(const at::Tensor& queries, const at::Tensor& keys,
                                const at::Tensor& values, double dropout);

}  // namespace plain
}  // namespace muond::ops
