#pragma once

#include "models/decoder/ops.h"

namespace muond::ops {

// `attend` without dropout, in muond's own kernels. The gradients of queries, keys and values lie
// side by side. The result is undefined unless the heads are BF16 of a width of 64 or 128, on
// Hopper.
[[nodiscard]] at::Tensor attend_on_hopper(const at::Tensor& queries, const at::Tensor& keys,
                                          const at::Tensor& values, at::Tensor* largest_logits,
                                          const Reach& reach);

}  // namespace muond::ops
