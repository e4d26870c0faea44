#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "models/data/data_spec.h"

// The decoder's operators. Autograd sees their inputs, but a Weight's gradient goes straight into
// its FP32 sum. Where a device has no fused form of one, it is its namesake in `plain`, which tests
// and `muonctl doctor` also hold it against.
namespace muond::ops {

struct Weight {
  at::Tensor values;
  // Null if it does not train. The first gradient makes an undefined sum. It outlives the backward
  // pass, which reaches the weight only if `values` is among the tensors that autograd is asked
  // for.
  at::Tensor* sum = nullptr;
};

// What a query attends to, of the keys up to its own.
struct Reach {
  // If there are any, the batch is one sequence in parts of these lengths, and it stays in its own.
  std::vector<std::int64_t> parts;
  // If it is not 0, only this many.
  std::int64_t window = 0;
};

// x W' for each of several matrices.
[[nodiscard]] std::vector<at::Tensor> linears(const at::Tensor& x, std::vector<Weight> weights);

// x W' + addend, which is a bias, a tensor of the result's shape, or undefined.
[[nodiscard]] at::Tensor linear(const at::Tensor& x, const Weight& weight,
                                const at::Tensor& addend = {});

// In one product, for BF16: x W' with the i-th matrix of `stack` for the next `counts[i]` rows of
// x. The counts stay on the device, so the host never waits for it.
[[nodiscard]] at::Tensor grouped_linear(const at::Tensor& x, const at::Tensor& stack,
                                        const at::Tensor& counts);

// The row of `padding_token`, if that is not negative, gets no gradient.
[[nodiscard]] at::Tensor embed(const at::Tensor& tokens, const Weight& table,
                               std::int64_t padding_token);

// Over the last dimension.
[[nodiscard]] at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, double eps);

// Turns the pairs (i, i + n / 2) of a [batch, length, heads, n] tensor by [length, n / 2] FP32
// tables.
[[nodiscard]] at::Tensor rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin);

// Causal attention. All are [batch, length, heads, n], and query heads may share a key head. With
// `dropout` it is the plain form on the CPU too. `largest_logits`, if given, gets each head's.
[[nodiscard]] at::Tensor attend(const at::Tensor& queries, const at::Tensor& keys,
                                const at::Tensor& values, double dropout,
                                at::Tensor* largest_logits = nullptr, const Reach& reach = {});

// silu(gate) * up. Its backward pass overwrites both.
[[nodiscard]] at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up);

// The FP32 cross-entropy of the logits x W', summed over the targets that are not kNoTarget. It
// holds one chunk of logits at a time, and forms the gradients while that is at hand. So the
// backward pass must start at this loss, with a gradient of 1.
[[nodiscard]] at::Tensor head_loss(const at::Tensor& x, const Weight& weight,
                                   const at::Tensor& targets);

// What `head_loss` holds at its peak, beside the weight's FP32 gradient.
[[nodiscard]] std::int64_t head_loss_bytes(std::int64_t rows, std::int64_t vocab_size,
                                           std::int64_t width, std::int64_t element_bytes,
                                           bool on_gpu);

// The positions of queries whose logits `plain::largest_logits` holds at a time.
inline constexpr std::int64_t kLogitStrip = 128;

namespace plain {

[[nodiscard]] at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, double eps);
[[nodiscard]] at::Tensor rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin);
[[nodiscard]] at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up);
[[nodiscard]] at::Tensor attend(const at::Tensor& queries, const at::Tensor& keys,
                                const at::Tensor& values, double dropout, std::int64_t window = 0);
[[nodiscard]] at::Tensor largest_logits(const at::Tensor& queries, const at::Tensor& keys,
                                        std::int64_t window = 0);

}  // namespace plain
}  // namespace muond::ops
