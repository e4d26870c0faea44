#include <ATen/ops/empty.h>

#include "core/kernels/cuda_part.h"
#include "core/kernels/kernels.h"

namespace muond {
namespace {

GpuMatmul::Matrices matrices_of(const at::Tensor& x) {
  return {{x.data_ptr(), x.scalar_type()}, x.sizes().data(), x.strides().data()};
}

// Gives the CUDA part its memory, from PyTorch's allocators.
class GpuKernels final : public Kernels {
 public:
  [[nodiscard]] std::string processor() const override { return launcher_.processor(); }

  // The table goes up through pinned memory, so the host does not wait for the stream.
  void run(const OpList& ops) const override {
    const std::int64_t bytes = launcher_.table_bytes(ops);
    if (bytes == 0) return;
    const at::Tensor staged = at::empty({bytes}, at::dtype(at::kByte).pinned_memory(true));
    const std::int64_t tiles = launcher_.fill_table(ops, staged.data_ptr());
    const at::Tensor table = staged.to(at::Device(at::kCUDA), /*non_blocking=*/true);
    launcher_.launch(ops, table.data_ptr(), tiles);
  }

  void multiply(const Matmul& p) const override {
    const bool adds = p.addend.defined();
    const GpuMatmul matmul{matrices_of(p.out),
                           matrices_of(p.a),
                           matrices_of(p.b),
                           matrices_of(adds ? p.addend : p.out),
                           static_cast<float>(p.alpha),
                           static_cast<float>(adds ? p.beta : 0)};
    if (p.symmetric && launcher_.multiply_triangle(matmul)) return;
    // Four strips leave out three eighths of the work. Thinner ones would no longer fill the GPU.
    constexpr std::int64_t kLeastStripRows = 512;
    const std::int64_t strips = std::min<std::int64_t>(4, p.out.size(1) / kLeastStripRows);
    if (p.symmetric && strips > 1) return multiply_by_panels(p, static_cast<int>(strips));
    at::Tensor workspace;
    launcher_.multiply(matmul, [&](std::int64_t bytes) {
      workspace = at::empty({bytes}, p.out.options().dtype(at::kByte));
      return workspace.data_ptr();
    });
  }

 private:
  const GpuLauncher& launcher_ = cuda_part().launcher();
};

}  // namespace

const Kernels& gpu_kernels() {
  static const GpuKernels kernels;
  return kernels;
}

}  // namespace muond
