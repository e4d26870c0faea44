#include "worker/optim/cpu_product.h"

#include "worker/optim/ns_method.h"

#ifdef MUOND_HAVE_ONEDNN
#include <dnnl.h>
#endif

namespace muond {
namespace {

#ifdef MUOND_HAVE_ONEDNN
// LibTorch takes FP32 products from MKL, which leaves AVX-512 unused on AMD's processors.
void multiply_fp32(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, double alpha,
                   double beta) {
  struct Operand {
    explicit Operand(const at::Tensor& x)
        : transposed(x.stride(0) == 1 && x.stride(1) >= x.size(0)),
          values(transposed || (x.stride(1) == 1 && x.stride(0) >= x.size(1)) ? x : x.contiguous()),
          leading(transposed ? x.stride(1) : std::max(values.stride(0), x.size(1))) {}

    bool transposed;
    at::Tensor values;
    std::int64_t leading;
  };
  const Operand left(a);
  const Operand right(b);
  const dnnl_status_t status = dnnl_sgemm(
      left.transposed ? 'T' : 'N', right.transposed ? 'T' : 'N', out.size(0), out.size(1),
      a.size(1), static_cast<float>(alpha), left.values.const_data_ptr<float>(), left.leading,
      right.values.const_data_ptr<float>(), right.leading, static_cast<float>(beta),
      out.data_ptr<float>(), std::max(out.stride(0), out.size(1)));
  TORCH_CHECK(status == dnnl_success, "oneDNN's product failed with status ", status);
}
#endif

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
#ifdef MUOND_HAVE_ONEDNN
  // oneDNN sums along the depth in one chain, whose error would grow with a vocabulary's size.
  constexpr std::int64_t kDeepest = 4096;
  if (type == at::kFloat && a.numel() > 0 && b.numel() > 0 && a.size(1) <= kDeepest) {
    multiply_fp32(out, a, b, alpha, beta);
    return;
  }
#endif
  out.addmm_(a, b, beta, alpha);
}

}  // namespace muond
