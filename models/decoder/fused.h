#pragma once

#include "core/kernels/kernels.h"
#include "models/decoder/kernels/row_kernels.h"

// What the operators' files share.
namespace muond::ops {

// Runs `make(T{})`, where T is the type of `like`, on that tensor's device.
template <typename Make>
void run_row_op(const at::Tensor& like, const Make& make) {
  run_rows(like.scalar_type() == at::kFloat ? RowOp(make(float{})) : RowOp(make(at::BFloat16{})),
           like.device());
}

}  // namespace muond::ops
