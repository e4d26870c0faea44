#pragma once

#include "core/kernels/kernels.h"

namespace muond {

// A matmul of single matrices on the CPU, by the fastest code at hand for their type. Beside what
// Matmul allows, `addend` may be `out` or have a row stride of 0, and both may be FP32 for BF16
// factors.
void multiply_on_cpu(const Matmul& matmul);

// Whether that computes only one triangle of a symmetric matmul.
[[nodiscard]] bool cpu_matmul_skips_a_triangle();

}  // namespace muond
