#include "core/kernels/cpu_product.h"

#include <ATen/Context.h>
#include <ATen/Version.h>

#include "core/kernels/kernels.h"

// LibTorch exports this, but does not install its header. A oneDNN of our own is no way round: its
// symbols clash with those of LibTorch's copy, and it falls back on code six times slower.
namespace at::native {
void mkldnn_matmul(const Tensor& a, const Tensor& b, const Tensor& out, float beta, float alpha);
}

namespace muond {
namespace {

// LibTorch takes FP32 products from MKL, which leaves AVX-512 unused on AMD's processors. Its
// oneDNN does not, but compiles a kernel for each shape, which an expert's ever-changing row count
// would not repay; and it sums along the depth in one chain, whose error would grow with a
// vocabulary's size.
bool suits_onednn(const at::Tensor& out, const at::Tensor& a) {
#ifdef __x86_64__
  constexpr std::int64_t kMultiple = 64;
  constexpr std::int64_t kDeepest = 4096;
  static const bool gains =
      __builtin_cpu_is("amd") && at::hasMKLDNN() && at::get_cpu_capability() == "AVX512";
  return gains && out.scalar_type() == at::kFloat && out.is_contiguous() && out.numel() > 0 &&
         a.numel() > 0 && (out.size(0) | out.size(1) | a.size(1)) % kMultiple == 0 &&
         a.size(1) <= kDeepest;
#else
  return false;
#endif
}

}  // namespace

void multiply_on_cpu(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, double alpha,
                     double beta) {
  const at::ScalarType type = out.scalar_type();
  if (type == at::kHalf ||
      (type == at::kBFloat16 && detect_hardware(at::kCPU) != NsHardware::kCpuBf16)) {
    // 16-bit hardware also sums exact products in FP32 and rounds once. This does the same at
    // FP32's speed, which is several times that of LibTorch's emulation.
    const at::Tensor wide = out.to(at::kFloat);
    multiply_on_cpu(wide, a.to(at::kFloat), b.to(at::kFloat), alpha, beta);
    out.copy_(wide);
    return;
  }
  if (alpha == 1 && beta == 0 && suits_onednn(out, a)) {
    at::native::mkldnn_matmul(a, b, out, 0, 1);
    return;
  }
  out.addmm_(a, b, beta, alpha);
}

}  // namespace muond
