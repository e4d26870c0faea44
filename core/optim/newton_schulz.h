#pragma once

#include <ATen/core/Tensor.h>

#include "core/optim/ns_method.h"

namespace muond {

// Orthogonalizes each matrix of a contiguous [batch, rows, cols] tensor of type `method.input`.
// Afterwards its memory holds the results as `method.output()`. Zero stays zero. Returns each
// matrix's norm before, as FP64 on the same device, without waiting for the device.
at::Tensor orthogonalize(const NsMethod& method, const at::Tensor& matrices);

// What `orthogonalize` allocates for each matrix of a batch, at its peak.
[[nodiscard]] std::int64_t orthogonalize_bytes(const NsMethod& method, std::int64_t rows,
                                               std::int64_t cols);

}  // namespace muond
