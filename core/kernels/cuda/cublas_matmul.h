#pragma once

#include "core/kernels/kernels.h"

namespace muond::cuda {

// Computes all of a matmul on the current stream. It calls cuBLASLt itself because that reads the
// addend where it lies; LibTorch's `baddbmm` first copies it, which for a square matmul costs
// about half as much again.
void cublas_multiply(const Matmul& matmul);

}  // namespace muond::cuda
