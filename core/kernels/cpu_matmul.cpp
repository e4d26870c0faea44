#include "core/kernels/cpu_matmul.h"

#include <ATen/Version.h>

#include "core/kernels/tiled/matmul.h"

namespace muond {
namespace {

tiled::Matrix matrix_of(const at::Tensor& x) {
  if (!x.defined()) return {};
  // The stride along a side of 1 means nothing, and the matmul needs one stride of 1.
  return {x.data_ptr(), x.scalar_type() == at::kBFloat16, x.stride(0),
          x.size(1) == 1 ? 1 : x.stride(1)};
}

at::Tensor with_a_unit_stride(const at::Tensor& x) {
  return x.stride(0) == 1 || x.stride(1) == 1 ? x : x.contiguous();
}

using Tiled = void (*)(const tiled::Matmul&);

// Null where LibTorch's own matmuls are faster: with AMX, and on Intel's other processors, for
// which MKL is tuned.
Tiled tiled_matmul_for([[maybe_unused]] at::ScalarType type) {
#ifdef __x86_64__
  if (detect_hardware(at::kCPU) == NsHardware::kCpuBf16)
    return type == at::kHalf || __builtin_cpu_supports("amx-bf16") ? nullptr
                                                                   : tiled::avx512::multiply;
  static const bool has_avx2 = __builtin_cpu_is("amd") && at::get_cpu_capability() == "AVX2";
  if (has_avx2 && type == at::kFloat) return tiled::avx2::multiply;
#endif
  return nullptr;
}

}  // namespace

bool cpu_matmul_skips_a_triangle() { return tiled_matmul_for(at::kFloat) != nullptr; }

void multiply_on_cpu(const Matmul& p) {
  const at::ScalarType type = p.a.scalar_type();
  if (const Tiled multiply = tiled_matmul_for(type);
      multiply != nullptr && p.a.numel() > 0 && p.b.numel() > 0) {
    const at::Tensor left = with_a_unit_stride(p.a);
    const at::Tensor right = with_a_unit_stride(p.b).t();
    multiply({p.out.size(0), p.out.size(1), left.size(1), matrix_of(left), matrix_of(right),
              static_cast<float>(p.alpha), matrix_of(p.addend), static_cast<float>(p.beta),
              matrix_of(p.out), p.symmetric});
    return;
  }
  if (type == at::kHalf ||
      (type == at::kBFloat16 && detect_hardware(at::kCPU) != NsHardware::kCpuBf16)) {
    // 16-bit hardware also sums exact products in FP32 and rounds once. This does the same at
    // FP32's speed, which is several times that of LibTorch's emulation.
    const at::Tensor wide =
        p.out.scalar_type() == at::kFloat ? p.out : p.out.new_empty(p.out.sizes(), at::kFloat);
    multiply_on_cpu({wide, p.a.to(at::kFloat), p.b.to(at::kFloat), p.alpha,
                     p.addend.defined() ? p.addend.to(at::kFloat) : p.addend, p.beta, p.symmetric});
    p.out.copy_(wide);
    return;
  }
  if (p.addend.defined()) p.out.copy_(p.addend);
  if (p.out.scalar_type() == type) {
    p.out.addmm_(p.a, p.b, p.addend.defined() ? p.beta : 0, p.alpha);
  } else {
    (p.addend.defined() ? p.out.mul_(p.beta) : p.out.zero_()).add_(p.a.mm(p.b), p.alpha);
  }
}

}  // namespace muond
