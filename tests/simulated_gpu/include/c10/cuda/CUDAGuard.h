#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/cuda/CUDAStream.h>

namespace c10::cuda {

using CUDAGuard = DeviceGuard;

}  // namespace c10::cuda
