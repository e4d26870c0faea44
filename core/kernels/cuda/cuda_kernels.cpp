#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

#include "core/kernels/cuda/cublas_product.h"
#include "core/kernels/cuda/launch.h"
#include "core/kernels/kernels.h"

namespace muond {
namespace {

// The table goes up through pinned memory, so the host does not wait for the stream.
template <typename Op>
void run_all(std::span<const Op> ops) {
  using Entry = cuda::TiledOp<Op>;
  if (ops.empty()) return;
  const at::Tensor staged = at::empty({static_cast<std::int64_t>(ops.size() * sizeof(Entry))},
                                      at::dtype(at::kByte).pinned_memory(true));
  std::int64_t tiles = 0;
  for (auto* entry = static_cast<Entry*>(staged.data_ptr()); const Op& op : ops) {
    new (entry++) Entry{op, tiles};
    tiles += cuda::tile_count(op);
  }
  const at::Tensor table = staged.to(at::kCUDA, /*non_blocking=*/true);
  cuda::launch(static_cast<const Entry*>(table.data_ptr()), static_cast<int>(ops.size()), tiles,
               c10::cuda::getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

class CudaKernels final : public Kernels {
 public:
  [[nodiscard]] std::string processor() const override {
    cudaDeviceProp properties{};
    C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, c10::cuda::current_device()));
    return properties.name;
  }

  void run(std::span<const MomentumOp> ops) const override { run_all(ops); }
  void run(std::span<const DivideOp> ops) const override { run_all(ops); }
  void run(std::span<const MuonOp> ops) const override { run_all(ops); }
  void run(std::span<const AdamOp> ops) const override { run_all(ops); }
  void run(std::span<const RowDotOp> ops) const override { run_all(ops); }

  void multiply(const Product& p) const override { cuda::cublas_multiply(p); }
};

}  // namespace

const Kernels& cuda_kernels() {
  static const CudaKernels kernels;
  return kernels;
}

}  // namespace muond
