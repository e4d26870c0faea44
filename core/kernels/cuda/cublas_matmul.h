#pragma once

#include <cuda_runtime_api.h>

#include "core/kernels/cuda_part.h"

namespace muond::cuda {

// Computes all of a matmul on the current device, whose index is `device`. It calls cuBLASLt itself
// because that reads the addend where it lies; LibTorch's `baddbmm` first copies it, which for a
// square matmul costs about half as much again.
void cublas_multiply(const GpuMatmul& matmul, const GpuLauncher::Allocate& workspace, int device,
                     cudaStream_t stream);

}  // namespace muond::cuda
