#pragma once

#include "models/decoder/ops.h"

namespace muond::ops {

// `attend` in one call of a GPU's kernel, for parts or a window, which PyTorch's public function
// would take only as a mask over all positions. Undefined if no kernel takes these arguments.
[[nodiscard]] at::Tensor attend_in_one_call(const at::Tensor& queries, const at::Tensor& keys,
                                            const at::Tensor& values, double dropout,
                                            const Reach& reach);

}  // namespace muond::ops
