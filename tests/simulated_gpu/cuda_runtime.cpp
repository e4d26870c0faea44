#include "tests/simulated_gpu/faults.h"
#include "tests/simulated_gpu/stream_handles.h"

struct CUstream_st {
  simulated_gpu::Stream stream;
};

struct CUevent_st {
  int device;
  simulated_gpu::Clock position;
};

namespace simulated_gpu {

cudaStream_t handle_of(Stream stream) {
  static auto handles = [] {
    std::array<CUstream_st, std::tuple_size_v<Clock>> all;
    for (int index = 0; CUstream_st& handle : all) {
      handle.stream = {index / kStreamsPerDevice, index % kStreamsPerDevice};
      ++index;
    }
    return all;
  }();
  return stream.id == 0 ? nullptr : &handles.at(stream.index());
}

Stream stream_of(cudaStream_t handle) {
  return handle == nullptr ? Stream{current_device(), 0} : handle->stream;
}

}  // namespace simulated_gpu

using namespace simulated_gpu;

cudaError_t cudaGetDeviceCount(int* count) {
  *count = kDevices;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  *properties = {kName, kRegionBytes, 9, 0};
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr /*attribute*/, int /*device*/) {
  *value = 9;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = 0;
  return cudaSuccess;
}

// LibTorch's CUDA half would have this.
extern "C" std::int32_t aoti_torch_get_current_cuda_stream(std::int32_t device, void** stream) {
  *stream = handle_of(current_stream(device));
  return 0;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t /*error*/) { return "no error"; }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st{current_device(), {}};
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Stream given = stream_of(stream);
  if (given.device != event->device)
    fault("an event of cuda:", event->device, " was recorded on cuda:", given.device);
  event->position = position_of(given);
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const Stream waiting = stream_of(stream);
  if (!has_defect(waiting.id == 0 ? "compute_does_not_wait" : "transfers_do_not_wait"))
    stream_waits_for(waiting, event->position);
  return cudaSuccess;
}
