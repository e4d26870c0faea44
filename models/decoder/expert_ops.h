#pragma once

#include "models/decoder/ops.h"

// The operators with which a GPU runs all experts of a layer at once, and the host never waits.
namespace muond::ops {

// PyTorch's grouped matmul takes up to this many groups, and lines of whole 16-byte vectors.
inline constexpr std::int64_t kMostGroups = 1023;
inline constexpr std::int64_t kGroupedWidthMultiple = 8;

// Rows that are sorted by expert.
struct Groups {
  // `counts` has each expert's rows, on the device.
  explicit Groups(const at::Tensor& counts);

  at::Tensor ends;
  at::Tensor is_empty;
};

// `linears` in BF16, where each group's rows meet their own expert's matrices. The weights are the
// first expert's, then the second's and so on, and are all joined.
[[nodiscard]] std::vector<at::Tensor> grouped_linears(const at::Tensor& x,
                                                      std::vector<Weight> weights,
                                                      const Groups& groups);

// Repeats each row k times, and puts the copies in `order`, a permutation of k times as many rows
// whose inverse is `inverse`. Unlike that of `index_select`, its backward pass needs no sort.
[[nodiscard]] at::Tensor permute_rows(const at::Tensor& x, const at::Tensor& order,
                                      const at::Tensor& inverse);

}  // namespace muond::ops
