#pragma once

#include "core/kernels/kernels.h"

// What the operators' files share.
namespace muond::ops {

// Runs `make(T{})`, where T is the type of `like`, on that tensor's device.
template <typename Make>
void run_row_op(const at::Tensor& like, const Make& make) {
  kernels_for(like.device())
      .run(like.scalar_type() == at::kFloat ? RowOp(make(float{})) : RowOp(make(at::BFloat16{})));
}

}  // namespace muond::ops
