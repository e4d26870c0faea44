#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/kernels/op_list.h"

// What libmuond_cuda.so holds. It takes pointers and no tensors, and asks PyTorch only for its
// current stream, through the stable ABI. So one build serves muond.torch on any PyTorch.
namespace muond {

struct GpuSurvey {
  struct Gpu {
    std::string name;
    std::int64_t memory_bytes = 0;
  };

  std::vector<Gpu> gpus;
  // Why the host's GPUs cannot be used, and what to do. Empty for a host that has none.
  std::string problem;
};

// A Matmul by its pointers. Without an addend, `addend` is `out` and `beta` is 0.
struct GpuMatmul {
  // A symmetric result with a shorter side takes cuBLAS's own matmul.
  static constexpr std::int64_t kShortestTriangle = 384;

  struct Matrices {
    Elements first;
    // Both are by batch, row and column.
    const std::int64_t* sizes;
    const std::int64_t* strides;
  };

  Matrices out;
  Matrices a;
  Matrices b;
  Matrices addend;
  float alpha;
  float beta;
};

// All calls work on the current device, in its current stream, and wait for nothing.
class GpuLauncher {
 public:
  // Gives so many bytes on the device, which last for the work that the call enqueues.
  using Allocate = std::function<void*(std::int64_t)>;

  virtual ~GpuLauncher() = default;

  [[nodiscard]] virtual std::string processor() const = 0;

  // A launch reads its ops from a table. The caller has it filled on the host, which gives the
  // count of tiles, and copies it to the device.
  [[nodiscard]] virtual std::int64_t table_bytes(const OpList& ops) const = 0;
  [[nodiscard]] virtual std::int64_t fill_table(const OpList& ops, void* table) const = 0;
  virtual void launch(const OpList& ops, const void* table, std::int64_t tiles) const = 0;

  virtual void multiply(const GpuMatmul& matmul, const Allocate& workspace) const = 0;
  // For a symmetric result. Returns false, and does nothing, unless this card has a kernel for one
  // triangle of it.
  [[nodiscard]] virtual bool multiply_triangle(const GpuMatmul& matmul) const = 0;
};

class CudaPart {
 public:
  virtual ~CudaPart() = default;

  [[nodiscard]] virtual const GpuLauncher& launcher() const = 0;
  // Takes the version of CUDA that PyTorch is built for, such as 13000.
  [[nodiscard]] virtual GpuSurvey survey(int pytorchs_cuda) const = 0;
  // The versions of the CUDA libraries that are loaded.
  [[nodiscard]] virtual std::string libraries() const = 0;
};

[[nodiscard]] bool is_built_with_cuda();
// The major version of CUDA that the part is built for. It is 0 without one, and for the simulator.
[[nodiscard]] int cuda_major_version();

// Also loads LibTorch's CUDA half, so a program that has not linked that calls this before any
// tensor work. Throws kRefused if this build or its LibTorch has no CUDA.
[[nodiscard]] const CudaPart& cuda_part();

// The part's survey, for the LibTorch that this program has linked.
[[nodiscard]] GpuSurvey survey_gpus();

}  // namespace muond
