#pragma once

#include <ATen/core/Tensor.h>

#include "tests/simulated_gpu/timeline.h"

namespace simulated_gpu {

// Notes the access, and returns the address at which the simulator can make it. It is a fault if
// the memory is not within one live allocation.
[[nodiscard]] void* reach(Stream stream, Range memory, Use use, const std::string& work);

// The same for a tensor on the device or in pinned memory. Returns a CPU tensor on its elements.
[[nodiscard]] at::Tensor reach(Stream stream, const at::Tensor& tensor, Use use,
                               const std::string& work);

// A new tensor on the stream's device, into which `work` has written these values.
[[nodiscard]] at::Tensor result_of(Stream stream, const at::Tensor& values,
                                   const std::string& work);

}  // namespace simulated_gpu
