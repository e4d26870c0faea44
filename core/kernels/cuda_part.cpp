#include "core/kernels/cuda_part.h"

#include <ATen/Version.h>

#include "core/base/error.h"
#include "core/base/parts.h"

namespace muond {
namespace {

const CudaPart& load() {
  if (!is_built_with_cuda()) {
    throw Error(ErrorKind::kRefused,
                "this build of muond has no CUDA; install a wheel from `./dev wheel --cuda`, or "
                "build with `./dev build --cuda`");
  }
  const std::string advice =
      c10::str("install the PyTorch that is built for CUDA ", MUOND_CUDA_MAJOR);
  // LibTorch's CUDA half loads first, so that the CUDA libraries are its own and no toolkit's.
  if (simulated_gpu_library() == nullptr) {
    load_library(folder_of_library(reinterpret_cast<const void*>(&at::get_cpu_capability)) +
                     "libtorch_cuda.so",
                 advice);
  }
  const auto entry = reinterpret_cast<const CudaPart* (*)()>(load_part("cuda", advice));
  return *entry();
}

}  // namespace

bool is_built_with_cuda() { return MUOND_CUDA_MAJOR > 0 || simulated_gpu_library() != nullptr; }

const CudaPart& cuda_part() {
  static const CudaPart& part = load();
  return part;
}

}  // namespace muond
