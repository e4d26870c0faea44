#pragma once

#include <ATen/core/Tensor.h>

namespace muond {

// The least and the greatest singular value of each matrix of a batch, from its Gram matrix. On the
// CPU they are exact. A GPU's eigensolver would make the host wait for each matrix, so there they
// come from Lanczos steps on the whole batch, and lie up to about 0.02 inside the true range.
class SingularRange {
 public:
  // Takes [batch, rows, cols], with singular values of about 1. It does not wait for the device.
  explicit SingularRange(const at::Tensor& matrices);

  // [batch, 2] in FP64 on the CPU. Call it once the host has waited for the device.
  [[nodiscard]] at::Tensor values() const;

  // What the constructor allocates for each matrix, at its peak.
  [[nodiscard]] static std::int64_t bytes(std::int64_t rows, std::int64_t cols);

 private:
  // One of these is defined: the Gram matrices' extreme eigenvalues, or as [batch, 2, steps] the
  // diagonal and the subdiagonal of their Lanczos matrices.
  at::Tensor eigenvalues_;
  at::Tensor tridiagonals_;
};

}  // namespace muond
