#pragma once

#include <c10/core/Device.h>

#include <cstdint>

#include "models/decoder/kernels/row_ops.h"

// The decoder's loops over contiguous rows of FP32 or BF16. They compute in FP32.
namespace muond::ops {

// On a GPU it makes one launch on the current stream, and waits for nothing.
void run_rows(const RowOp& op, c10::Device device);

// A GPU has LibTorch's own fused RMSNorm.
template <typename T>
struct RowKernels {
  // `scales` gets each row's inverse root mean square.
  static void rms_norm(std::int64_t rows, std::int64_t cols, const T* x, const T* weight, float eps,
                       T* y, float* scales);
  // Adds to `weight_gradient`.
  static void rms_norm_backward(std::int64_t rows, std::int64_t cols, const T* x, const T* weight,
                                const float* scales, const T* y_gradient, T* x_gradient,
                                float* weight_gradient);
};

}  // namespace muond::ops
