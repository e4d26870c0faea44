#pragma once

#include "core/kernels/kernels.h"

namespace muond {

// A product of single matrices on the CPU, by the fastest code at hand for their type. Beside what
// Product allows, `addend` may be `out` or have a row stride of 0, and both may be FP32 for BF16
// factors.
void multiply_on_cpu(const Product& product);

// Whether that computes only one triangle of a symmetric product of this type.
[[nodiscard]] bool cpu_product_skips_a_triangle(at::ScalarType type);

}  // namespace muond
