#pragma once

#include <ATen/core/Tensor.h>

#include <string>

#include "core/kernels/op_list.h"

namespace muond {

// The kinds of processor that `ns_precision: auto` tells apart.
enum class NsHardware : std::uint8_t { kCpuFp32, kCpuBf16, kGpu };

[[nodiscard]] NsHardware detect_hardware(c10::Device device);

// out = alpha * a b + beta * addend, for each matrix of a batch, rounded once. All tensors are
// [batch, rows, cols] of one type, with unit stride along rows or columns; `out` has it along
// columns, and overlaps none of the others. `addend` may be undefined.
struct Matmul {
  at::Tensor out;
  at::Tensor a;
  at::Tensor b;
  double alpha = 1;
  at::Tensor addend;
  double beta = 0;
  // The result is known to be symmetric, so one triangle may be computed and mirrored.
  bool symmetric = false;
};

// The kernels for one kind of device. A call runs all of its ops, which are
// independent, and on a GPU it makes one launch on the current stream and waits for nothing.
class Kernels {
 public:
  virtual ~Kernels() = default;

  // The GPU's model, or the CPU's maker and instruction set: what libraries choose their code by.
  [[nodiscard]] virtual std::string processor() const = 0;

  virtual void run(const OpList& ops) const = 0;
  virtual void multiply(const Matmul& matmul) const = 0;

 protected:
  // Multiplies a symmetric matmul's lower triangle as `panels` strips of rows, and mirrors it.
  void multiply_by_panels(const Matmul& matmul, int panels) const;
};

[[nodiscard]] const Kernels& cpu_kernels();
// Both throw kRefused for a GPU in a build without CUDA.
[[nodiscard]] const Kernels& gpu_kernels();
[[nodiscard]] const Kernels& kernels_for(at::Device device);

// The tensor must be contiguous.
[[nodiscard]] inline Elements elements_of(const at::Tensor& tensor) {
  return {tensor.data_ptr(), tensor.scalar_type()};
}

}  // namespace muond
