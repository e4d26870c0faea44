#pragma once

#include <dlfcn.h>

namespace muond {

// Whether the driver's library is installed. This does not start CUDA.
[[nodiscard]] inline bool has_nvidia_driver() {
  static const bool is_there = ::dlopen("libcuda.so.1", RTLD_LAZY) != nullptr;
  return is_there;
}

}  // namespace muond
