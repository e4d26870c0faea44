#pragma once

#include <string>
#include <vector>

#include "core/kernels/kernels.h"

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

// What libmuond_cuda.so holds.
class CudaPart {
 public:
  virtual ~CudaPart() = default;

  [[nodiscard]] virtual const Kernels& kernels() const = 0;
  [[nodiscard]] virtual GpuSurvey survey() const = 0;
  // The versions of the CUDA libraries that are loaded.
  [[nodiscard]] virtual std::string libraries() const = 0;
};

[[nodiscard]] bool is_built_with_cuda();

// Also loads LibTorch's CUDA half, so a program that has not linked that calls this before any
// tensor work. Throws kRefused if this build or its LibTorch has no CUDA.
[[nodiscard]] const CudaPart& cuda_part();

}  // namespace muond
