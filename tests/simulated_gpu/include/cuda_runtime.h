#pragma once

// What nvcc gives a .cu file, for a C++ compiler.

#include <cuda_runtime_api.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "tests/simulated_gpu/thread_block.h"

#define __device__
#define __host__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
// One block runs at a time.
#define __shared__ static

#define threadIdx simulated_gpu::thread_index
#define blockIdx simulated_gpu::block_index
// A macro would also rename the launch config's member.
inline const simulated_gpu::Coordinate& blockDim = simulated_gpu::block_size;

using std::max;
using std::min;

// A GPU faults on a vector that is not aligned, and the compiler's check in kernels.cpp does too.
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }

inline void __syncthreads() { simulated_gpu::meet_block(); }
inline void __syncwarp() { simulated_gpu::meet_warp(); }

template <typename T>
T __shfl_sync(unsigned, T value, unsigned lane) {
  return simulated_gpu::shuffle(value, lane);
}
template <typename T>
T __shfl_xor_sync(unsigned, T value, unsigned bits) {
  return simulated_gpu::shuffle(value, threadIdx.x % 32 ^ bits);
}
template <typename T>
T __shfl_down_sync(unsigned, T value, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  return simulated_gpu::shuffle(value, lane + distance < 32 ? lane + distance : lane);
}

enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
template <typename Kernel>
cudaError_t cudaFuncSetAttribute(Kernel*, cudaFuncAttribute, int bytes) {
  return bytes <= 227 << 10 ? cudaSuccess : cudaErrorInvalidValue;
}

// kernels.cpp has the definition.
template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments);
