#pragma once

#include <cstdint>

// The loops behind ops.h, on contiguous rows of FP32 or BF16. They compute in FP32.
namespace muond::ops {

template <typename T>
struct RowKernels {
  // `scales` gets each row's inverse root mean square.
  static void rms_norm(std::int64_t rows, std::int64_t cols, const T* x, const T* weight, float eps,
                       T* y, float* scales);
  // Adds to `weight_gradient`.
  static void rms_norm_backward(std::int64_t rows, std::int64_t cols, const T* x, const T* weight,
                                const float* scales, const T* y_gradient, T* x_gradient,
                                float* weight_gradient);
  // One position's `heads`, each of 2 * `half` elements. `direction` -1 turns them back.
  static void rotate(std::int64_t heads, std::int64_t half, const T* x, const float* cos,
                     const float* sin, float direction, T* y);
  static void swiglu(std::int64_t count, const T* gate, const T* up, T* y);
  static void swiglu_backward(std::int64_t count, const T* gate, const T* up, const T* y_gradient,
                              T* gate_gradient, T* up_gradient);
  // Returns one row's cross-entropy, and with `to_gradient` replaces the logits by its gradient.
  static float cross_entropy(std::int64_t count, T* logits, std::int64_t target, bool to_gradient);
};

}  // namespace muond::ops
