#pragma once

#include <cuda_runtime_api.h>

#include "tests/simulated_gpu/timeline.h"

namespace simulated_gpu {

// What every message calls the device.
inline constexpr const char* kName = "simulated GPU";

[[nodiscard]] cudaStream_t handle_of(Stream stream);
[[nodiscard]] Stream stream_of(cudaStream_t handle);

}  // namespace simulated_gpu
