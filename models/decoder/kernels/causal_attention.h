#pragma once

#include <cstdint>

// Causal attention on x86-64 that skips the half of the logits which the mask hides. It reads and
// writes FP32 or BF16, computes in FP32, and holds only one small block of logits at a time.
namespace muond::ops {

template <typename T>
struct CausalAttention {
  // One sequence's key head, with the `group` query heads that share it. Each pointer is to the
  // first head at the first position; a head's `width` elements follow the one before.
  std::int64_t length = 0;
  std::int64_t width = 0;
  std::int64_t group = 1;
  // In elements from one position to the next: of queries and outputs, and of keys and values.
  std::int64_t query_stride = 0;
  std::int64_t key_stride = 0;
  const T* queries = nullptr;
  const T* keys = nullptr;
  const T* values = nullptr;
  T* output = nullptr;
  // [group, length]: the logarithm of each query's sum of exponentials.
  float* log_sums = nullptr;
  // [group]: `forward` raises each to its head's largest logit.
  float* largest_logits = nullptr;

  struct Gradients {
    const T* output;
    T* queries;
    T* keys;
    T* values;
  };

  // Writes `output` and `log_sums`.
  void forward() const;
  // Reads them.
  void backward(const Gradients& gradients) const;
};

// Whether this processor can run it, and runs it faster than LibTorch's own attention.
[[nodiscard]] bool causal_attention_gains(bool is_bf16);

}  // namespace muond::ops
