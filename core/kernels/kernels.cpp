#include "core/kernels/kernels.h"

#include <ATen/Version.h>

#include <algorithm>

namespace muond {

NsHardware detect_hardware(c10::Device device) {
  if (device.is_cuda()) return NsHardware::kGpu;
#if defined(__x86_64__)
  // LibTorch's own answer comes first, so that ATEN_CPU_CAPABILITY holds this choice back too.
  static const bool has_bf16 =
      at::get_cpu_capability() == "AVX512" && __builtin_cpu_supports("avx512bf16");
  if (has_bf16) return NsHardware::kCpuBf16;
#endif
  return NsHardware::kCpuFp32;
}

const Kernels& kernels_for(at::Device device) {
  return device.is_cuda() ? gpu_kernels() : cpu_kernels();
}

void Kernels::multiply_by_panels(const Matmul& matmul, int panels) const {
  constexpr std::int64_t kRowMultiple = 64;
  const std::int64_t side = matmul.out.size(1);
  const std::int64_t height =
      ((side + panels - 1) / panels + kRowMultiple - 1) / kRowMultiple * kRowMultiple;
  for (std::int64_t top = 0; top < side; top += height) {
    const std::int64_t bottom = std::min(side, top + height);
    const auto strip = [&](const at::Tensor& whole) {
      return whole.defined() ? whole.slice(1, top, bottom).slice(2, 0, bottom) : whole;
    };
    multiply({strip(matmul.out), matmul.a.slice(1, top, bottom), matmul.b.slice(2, 0, bottom),
              matmul.alpha, strip(matmul.addend), matmul.beta});
    if (top == 0) continue;
    const at::Tensor left = matmul.out.slice(1, top, bottom).slice(2, 0, top);
    matmul.out.slice(1, 0, top).slice(2, top, bottom).copy_(left.mT());
  }
}

}  // namespace muond
