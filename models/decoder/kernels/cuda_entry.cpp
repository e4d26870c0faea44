// The entry of libmuond_decoder_cuda.so.
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

#include "models/decoder/kernels/decoder_gpu.h"
#include "models/decoder/kernels/launch.h"

namespace muond::ops {
namespace {

class Part final : public DecoderGpu {
 public:
  void run(const RowOp& op) const override {
    C10_CUDA_CHECK(cuda::launch(op, c10::cuda::getCurrentCUDAStream()));
  }

  [[nodiscard]] bool is_hopper() const override {
    int major = 0;
    C10_CUDA_CHECK(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor,
                                          c10::cuda::getCurrentCUDAStream().device_index()));
    return major == 9;
  }

  void run(const AttentionOp& op) const override {
    C10_CUDA_CHECK(cuda::launch(op, c10::cuda::getCurrentCUDAStream()));
  }
};

}  // namespace

extern "C" const DecoderGpu* muond_decoder_cuda_entry() {
  static const Part part;
  return &part;
}

}  // namespace muond::ops
