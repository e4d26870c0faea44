#pragma once

#include <cuda_runtime_api.h>

#include "core/kernels/cuda_part.h"

namespace muond::cuda {

// Whether the kernel below takes it, and gains: 16-bit elements, lines that start on 16 bytes, and
// a result of at least three tiles a side.
[[nodiscard]] bool suits_hoppers_triangle(const GpuMatmul& matmul);

// Multiplies the tiles of one triangle, and stores each twice, in one launch. Only for a card of
// compute capability 9.0.
[[nodiscard]] cudaError_t launch_triangle(const GpuMatmul& matmul, cudaStream_t stream);

}  // namespace muond::cuda
