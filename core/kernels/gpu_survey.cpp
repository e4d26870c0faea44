#include <ATen/detail/CUDAHooksInterface.h>

#include "core/kernels/cuda_part.h"

namespace muond {

GpuSurvey survey_gpus() {
  // LibTorch has its CUDA hooks only once the part is loaded.
  const CudaPart& part = cuda_part();
  return part.survey(static_cast<int>(at::detail::getCUDAHooks().versionCUDART()));
}

}  // namespace muond
