#pragma once

#include <c10/core/Device.h>
#include <cuda_runtime_api.h>

#include "tests/simulated_gpu/stream_handles.h"

namespace c10::cuda {

class CUDAStream {
 public:
  explicit CUDAStream(simulated_gpu::Stream stream) : stream_(stream) {}

  operator cudaStream_t() const { return simulated_gpu::handle_of(stream_); }
  DeviceIndex device_index() const { return static_cast<DeviceIndex>(stream_.device); }
  Device device() const { return {kCUDA, device_index()}; }
  // It orders nothing. Otherwise a watchdog's polls would hide races at random.
  bool query() const { return true; }

 private:
  simulated_gpu::Stream stream_;
};

inline DeviceIndex current_device() {
  return static_cast<DeviceIndex>(simulated_gpu::current_device());
}

inline CUDAStream getCurrentCUDAStream(DeviceIndex device = current_device()) {
  return CUDAStream(simulated_gpu::current_stream(device));
}

inline CUDAStream getStreamFromPool(bool /*is_urgent*/, DeviceIndex device) {
  return CUDAStream(simulated_gpu::stream_from_pool(device));
}

}  // namespace c10::cuda
