#pragma once

#include <dlfcn.h>

#include "core/base/parts.h"

namespace muond {

// Whether the driver's library is installed. This does not start CUDA.
[[nodiscard]] inline bool has_nvidia_driver() {
  static const bool is_there =
      simulated_gpu_library() != nullptr || ::dlopen("libcuda.so.1", RTLD_LAZY) != nullptr;
  return is_there;
}

}  // namespace muond
