#pragma once

#include <c10/util/accumulate.h>

#include "core/kernels/kernels.h"
#include "models/decoder/kernels/row_kernels.h"

// What the operators' files share.
namespace muond::ops {

// The row kernels read rows that lie some elements apart, as columns of a wider matrix do. A row is
// all axes from `row_axis` on. Returns the tensor as [rows, cols], a copy only if it has to be.
inline at::Tensor as_rows(const at::Tensor& x, std::int64_t row_axis) {
  const at::Tensor rows = x.reshape({-1, c10::multiply_integers(x.sizes().slice(row_axis))});
  return rows.stride(1) == 1 && rows.stride(0) >= rows.size(1) ? rows : rows.contiguous();
}

// Runs `make(T{})`, where T is the type of `like`, on that tensor's device.
template <typename Make>
void run_row_op(const at::Tensor& like, const Make& make) {
  run_rows(like.scalar_type() == at::kFloat ? RowOp(make(float{})) : RowOp(make(at::BFloat16{})),
           like.device());
}

}  // namespace muond::ops
