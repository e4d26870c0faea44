#pragma once

#include <ATen/core/Tensor.h>

namespace muond {

// out = alpha * a b + beta * out, for matrices on the CPU, through the fastest library at hand for
// their type. `out` has unit stride along its columns, and with `beta` 0 is only written.
void multiply_on_cpu(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                     double alpha = 1, double beta = 0);

}  // namespace muond
