#pragma once

#include <ATen/core/Generator.h>

namespace simulated_gpu {

// A CPU generator that stands for the device's own.
[[nodiscard]] const at::Generator& generator_of(int device);

}  // namespace simulated_gpu
