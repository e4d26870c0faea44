#pragma once

// What nvcc gives a .cu file, for a C++ compiler.

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cmath>

#include "tests/simulated_gpu/thread_block.h"

#define __device__
#define __host__
#define __global__
#define __launch_bounds__(...)
// One block runs at a time.
#define __shared__ static

#define threadIdx simulated_gpu::thread_index
#define blockIdx simulated_gpu::block_index

using std::min;

inline void __syncthreads() { simulated_gpu::meet_block(); }
inline double __shfl_down_sync(unsigned, double value, unsigned distance) {
  return simulated_gpu::shuffle_down(value, distance);
}

// kernels.cpp has the definition.
template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments);
