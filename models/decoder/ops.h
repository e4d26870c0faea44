#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "models/data/data_spec.h"

// The decoder's operators. Autograd sees their inputs, but a Weight's gradient goes straight into
// its FP32 sum. Those in `plain` use only PyTorch's public operators. They serve a job that asks
// for them, and SelfCheck holds the fused ones against them.
namespace muond::ops {

struct Weight {
  at::Tensor values;
  // Null if it does not train. The first gradient makes an undefined sum. It outlives the backward
  // pass, which reaches the weight only if `values` is among the tensors that autograd is asked
  // for.
  at::Tensor* sum = nullptr;
  // On a GPU, its operators keep to PyTorch's plain ones.
  bool is_plain = false;
};

// What a query attends to, of the keys up to its own.
struct Reach {
  // The batch is one sequence in parts of these lengths, and a query stays in its own.
  [[nodiscard]] static Reach in_parts(std::vector<std::int64_t> lengths, at::Device device);
  [[nodiscard]] Reach within(std::int64_t positions) const {
    return {parts, starts, positions, is_plain};
  }

  std::vector<std::int64_t> parts;
  // With several parts: where each starts and where the last ends, as int32 on the device.
  at::Tensor starts;
  // If it is not 0, only this many keys.
  std::int64_t window = 0;
  // Each part, and each strip of a window, is then a call of PyTorch's public attention.
  bool is_plain = false;
};

// x W' for each of several matrices. Those that are joined take one matmul; see joined.h.
[[nodiscard]] std::vector<at::Tensor> linears(const at::Tensor& x, std::vector<Weight> weights);

// x W' + addend, which is a bias, a tensor of the result's shape, or undefined.
[[nodiscard]] at::Tensor linear(const at::Tensor& x, const Weight& weight,
                                const at::Tensor& addend = {});

// The row of `padding_token`, if that is not negative, gets no gradient.
[[nodiscard]] at::Tensor embed(const at::Tensor& tokens, const Weight& table,
                               std::int64_t padding_token);

// Over the last dimension.
[[nodiscard]] at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, double eps);

// Turns the pairs (i, i + n / 2) of queries and keys, each [batch, length, heads, n], by
// [length, n / 2] FP32 tables. Its backward pass overwrites gradients that lie side by side.
[[nodiscard]] std::vector<at::Tensor> rotate(const at::Tensor& queries, const at::Tensor& keys,
                                             const at::Tensor& cos, const at::Tensor& sin);

// Cuts the last axis. Gradients that lie side by side pass through it without a copy.
[[nodiscard]] std::vector<at::Tensor> split(const at::Tensor& x,
                                            const std::vector<std::int64_t>& widths);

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
                                           bool on_gpu, bool is_plain);

// The positions of queries whose logits `plain::largest_logits` holds at a time.
inline constexpr std::int64_t kLogitStrip = 128;

namespace plain {

[[nodiscard]] at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, double eps);
[[nodiscard]] std::vector<at::Tensor> rotate(const at::Tensor& queries, const at::Tensor& keys,
                                             const at::Tensor& cos, const at::Tensor& sin);
[[nodiscard]] at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up);
[[nodiscard]] at::Tensor attend(const at::Tensor& queries, const at::Tensor& keys,
                                const at::Tensor& values, double dropout, std::int64_t window = 0);
[[nodiscard]] at::Tensor largest_logits(const at::Tensor& queries, const at::Tensor& keys,
                                        const Reach& reach = {});

}  // namespace plain
}  // namespace muond::ops
