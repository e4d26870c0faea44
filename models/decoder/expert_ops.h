#pragma once

#include "models/decoder/ops.h"

// The operators with which a GPU runs all experts of a layer at once, and the host never waits.
namespace muond::ops {

// PyTorch's grouped matmul takes up to this many groups, and lines of whole 16-byte vectors.
inline constexpr std::int64_t kMostGroups = 1023;
inline constexpr std::int64_t kGroupedWidthMultiple = 8;

// The order in which each of the tokens' choices has a row, sorted by expert.
struct Sorting {
  // `chosen` is [tokens, choices].
  explicit Sorting(const at::Tensor& chosen);

  // By row, its token; and as `chosen` lies, each choice's row.
  at::Tensor tokens;
  at::Tensor places;
};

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

// Gives each BF16 row its token's values. Unlike that of `index_select`, its backward pass needs no
// sort.
[[nodiscard]] at::Tensor spread_rows(const at::Tensor& x, const Sorting& sorting);

// For each token, the sum of its BF16 rows times their `shares`, which lie as its choices do. Its
// backward pass overwrites the rows.
[[nodiscard]] at::Tensor mix_rows(const at::Tensor& rows, const at::Tensor& shares,
                                  const Sorting& sorting);

}  // namespace muond::ops
