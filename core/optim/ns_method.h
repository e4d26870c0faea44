#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <cstdint>
#include <string>
#include <vector>

#include "core/kernels/kernels.h"
#include "core/optim/settings.h"

namespace muond {

// Exactly how one matrix is orthogonalized.
struct NsMethod {
  std::vector<NsTriple> steps;
  // Empty for the standard iteration. For the Gram iteration, the steps between restarts.
  std::vector<int> segments;
  // The direction is stored and sent as `input`, and the matmuls are formed in `work`.
  c10::ScalarType input = c10::kFloat;
  c10::ScalarType work = c10::kFloat;
  // Whether a matmul and the sum that follows it are rounded once, not twice.
  bool fused = true;
  // Whether a symmetric result may be computed as one triangle, and mirrored.
  bool mirrors = true;
  // With N the matrix's norm, it is divided by `norm_factor * N + eps` or else by `max(N, eps)`.
  bool add_eps = false;
  double norm_factor = 1;
  double eps = 0;

  // The result takes the place of the input, so the two have one size.
  [[nodiscard]] c10::ScalarType output() const {
    return c10::elementSize(work) == c10::elementSize(input) ? work : input;
  }

  // The work for one matrix, counting half for a symmetric matmul.
  [[nodiscard]] double flops(std::int64_t rows, std::int64_t cols) const;

  // Such as "fp32 gram 2+3".
  [[nodiscard]] std::string describe() const;
};

// A fixed rule of settings, hardware and shape, never of a timing or the rank count.
[[nodiscard]] NsMethod choose_ns_method(const OptimizerSettings& settings, NsHardware hardware,
                                        std::int64_t rows, std::int64_t cols);

}  // namespace muond
