#include <cublasLt.h>
#include <nccl.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/headeronly/util/shim_utils.h>

#include "core/base/join_words.h"
#include "core/kernels/cuda/cublas_matmul.h"
#include "core/kernels/cuda/hopper/symmetric_matmul.h"
#include "core/kernels/cuda/launch.h"
#include "core/kernels/cuda_part.h"

namespace muond {
namespace {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  // CUDA would report the error once more, to PyTorch's next launch.
  cudaGetLastError();
  throw std::runtime_error(join_words("CUDA failed: ", cudaGetErrorString(status)));
}

int current_device() {
  std::int32_t device = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_device_index(&device));
  return device;
}

cudaStream_t current_stream() {
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(current_device(), &stream));
  return static_cast<cudaStream_t>(stream);
}

class Launcher final : public GpuLauncher {
 public:
  [[nodiscard]] std::string processor() const override {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, current_device()));
    return properties.name;
  }

  [[nodiscard]] std::int64_t table_bytes(const OpList& ops) const override {
    return std::visit(
        []<typename Op>(std::span<const Op> list) {
          return static_cast<std::int64_t>(list.size() * sizeof(cuda::TiledOp<Op>));
        },
        ops);
  }

  [[nodiscard]] std::int64_t fill_table(const OpList& ops, void* table) const override {
    return std::visit(
        [=]<typename Op>(std::span<const Op> list) {
          std::int64_t tiles = 0;
          for (auto* entry = static_cast<cuda::TiledOp<Op>*>(table); const Op& op : list) {
            new (entry++) cuda::TiledOp<Op>{op, tiles};
            tiles += cuda::tile_count(op);
          }
          return tiles;
        },
        ops);
  }

  void launch(const OpList& ops, const void* table, std::int64_t tiles) const override {
    check(cuda::launch(ops, table, tiles, current_stream()));
  }

  void multiply(const GpuMatmul& matmul, const Allocate& workspace) const override {
    cuda::cublas_multiply(matmul, workspace, current_device(), current_stream());
  }

  [[nodiscard]] bool multiply_triangle(const GpuMatmul& matmul) const override {
    int major = 0;
    check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, current_device()));
    if (major != 9 || !cuda::suits_hoppers_triangle(matmul)) return false;
    check(cuda::launch_triangle(matmul, current_stream()));
    return true;
  }
};

std::string version_text(int version) {
  return join_words(version / 1000, ".", version % 1000 / 10);
}

// LibTorch's own count of the GPUs is 0 after any of these errors, which would hide them.
std::string describe_problem(cudaError_t status) {
  if (status == cudaErrorNoDevice || status == cudaErrorStubLibrary) return {};
  if (status != cudaErrorInsufficientDriver) {
    return join_words("CUDA cannot start: ", cudaGetErrorString(status),
                      "; see whether `nvidia-smi` works");
  }
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return {};  // There is no driver at all.
  return join_words("the NVIDIA driver is for CUDA ", version_text(driver),
                    ", and this build needs one for CUDA ", CUDART_VERSION / 1000,
                    "; upgrade the driver");
}

class Part final : public CudaPart {
 public:
  [[nodiscard]] const GpuLauncher& launcher() const override { return launcher_; }

  [[nodiscard]] GpuSurvey survey(int pytorchs_cuda) const override {
    if (pytorchs_cuda / 1000 != CUDART_VERSION / 1000) {
      return {.problem = join_words("PyTorch is built for CUDA ", version_text(pytorchs_cuda),
                                    "; install the one for CUDA ", CUDART_VERSION / 1000)};
    }
    int count = 0;
    if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess)
      return {.problem = describe_problem(status)};
    GpuSurvey found;
    for (int index = 0; index < count; ++index) {
      cudaDeviceProp gpu{};
      check(cudaGetDeviceProperties(&gpu, index));
      if (gpu.major * 10 + gpu.minor < MUOND_OLDEST_GPU) {
        return {.problem = join_words("GPU ", index, " is a ", gpu.name,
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
    return join_words("CUDA ", version_text(CUDART_VERSION), ", cuBLAS ", cublasLtGetVersion(),
                      ", NCCL ", nccl);
  }

 private:
  Launcher launcher_;
};

}  // namespace

extern "C" const CudaPart* muond_cuda_entry() {
  static const Part part;
  return &part;
}

}  // namespace muond
