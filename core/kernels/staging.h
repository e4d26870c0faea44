#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

// Copies between the host and a GPU through pinned memory, which leave the GPU's queue full. For a
// tensor that is already where it is wanted, the first two return that tensor.
namespace muond {

[[nodiscard]] inline at::Tensor send_to(at::Device device, const at::Tensor& values) {
  return device.is_cpu() ? values : values.pin_memory().to(device, /*non_blocking=*/true);
}

// The host may read the result once it has waited for the current stream.
[[nodiscard]] inline at::Tensor fetch_later(const at::Tensor& values) {
  return values.to(at::Device(at::kCPU), /*non_blocking=*/true);
}

// FP32 copies on the CPU of tensors that are on `device` or on the CPU, after a single wait.
[[nodiscard]] std::vector<at::Tensor> fetch_copies(at::Device device,
                                                   std::span<const at::Tensor> tensors);

// Waits for the work that is in the device's current stream.
void wait_for(at::Device device);

}  // namespace muond
