#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#include <cublasLt.h>
#include <nccl.h>

#include "core/kernels/cuda/cublas_matmul.h"
#include "core/kernels/cuda/launch.h"
#include "core/kernels/cuda_part.h"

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
  C10_CUDA_CHECK(cuda::launch(ops, table.data_ptr(), tiles, c10::cuda::getCurrentCUDAStream()));
}

class CudaKernels final : public Kernels {
 public:
  [[nodiscard]] std::string processor() const override {
    cudaDeviceProp properties{};
    C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, c10::cuda::current_device()));
    return properties.name;
  }

  void run(const OpList& ops) const override {
    std::visit([](auto list) { run_all(list); }, ops);
  }

  void multiply(const Matmul& p) const override {
    // Four strips leave out three eighths of the work. Thinner ones would no longer fill the GPU.
    constexpr std::int64_t kLeastStripRows = 512;
    const std::int64_t strips = std::min<std::int64_t>(4, p.out.size(1) / kLeastStripRows);
    if (p.symmetric && strips > 1) return multiply_by_panels(p, static_cast<int>(strips));
    cuda::cublas_multiply(p);
  }
};

std::string version_text(int version) { return c10::str(version / 1000, ".", version % 1000 / 10); }

// LibTorch's own count of the GPUs is 0 after any of these errors, which would hide them.
std::string describe_problem(cudaError_t status) {
  if (status == cudaErrorNoDevice || status == cudaErrorStubLibrary) return {};
  if (status != cudaErrorInsufficientDriver) {
    return c10::str("CUDA cannot start: ", cudaGetErrorString(status),
                    "; see whether `nvidia-smi` works");
  }
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return {};  // There is no driver at all.
  return c10::str("the NVIDIA driver is for CUDA ", version_text(driver),
                  ", and this build needs one for CUDA ", CUDART_VERSION / 1000,
                  "; upgrade the driver");
}

class Part final : public CudaPart {
 public:
  [[nodiscard]] const Kernels& kernels() const override { return kernels_; }

  [[nodiscard]] GpuSurvey survey() const override {
    if (const long theirs = at::detail::getCUDAHooks().versionCUDART();
        theirs / 1000 != CUDART_VERSION / 1000) {
      return {.problem = c10::str("PyTorch is built for CUDA ", version_text(theirs),
                                  "; install the one for CUDA ", CUDART_VERSION / 1000)};
    }
    int count = 0;
    if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess)
      return {.problem = describe_problem(status)};
    GpuSurvey found;
    for (int index = 0; index < count; ++index) {
      cudaDeviceProp gpu{};
      C10_CUDA_CHECK(cudaGetDeviceProperties(&gpu, index));
      if (gpu.major * 10 + gpu.minor < MUOND_OLDEST_GPU) {
        return {.problem = c10::str("GPU ", index, " is a ", gpu.name,
                                    ", which is older than this build's sm_", MUOND_OLDEST_GPU,
                                    "; hide it with CUDA_VISIBLE_DEVICES")};
      }
      found.gpus.push_back({gpu.name, static_cast<std::int64_t>(gpu.totalGlobalMem)});
    }
    return found;
  }

  [[nodiscard]] std::string libraries() const override {
    int nccl = 0;
    ncclGetVersion(&nccl);
    return c10::str("CUDA ", version_text(CUDART_VERSION), ", cuBLAS ", cublasLtGetVersion(),
                    ", NCCL ", nccl);
  }

 private:
  CudaKernels kernels_;
};

}  // namespace

extern "C" const CudaPart* muond_cuda_entry() {
  static const Part part;
  return &part;
}

}  // namespace muond
