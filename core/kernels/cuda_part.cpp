#include "core/kernels/cuda_part.h"

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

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
      "install the PyTorch that is built for CUDA " + std::to_string(MUOND_CUDA_MAJOR);
  // LibTorch's CUDA half loads first, so that the CUDA libraries are its own and no toolkit's.
  if (simulated_gpu_library() == nullptr) {
    load_library(folder_of_library(reinterpret_cast<const void*>(&aoti_torch_abi_version)) +
                     "libtorch_cuda.so",
                 advice);
  }
  const auto entry = reinterpret_cast<const CudaPart* (*)()>(load_part("cuda", advice));
  return *entry();
}

}  // namespace

bool is_built_with_cuda() { return MUOND_CUDA_MAJOR > 0 || simulated_gpu_library() != nullptr; }

int cuda_major_version() { return MUOND_CUDA_MAJOR; }

const CudaPart& cuda_part() {
  static const CudaPart& part = load();
  return part;
}

}  // namespace muond
