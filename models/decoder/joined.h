#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "models/decoder/ops.h"

// Weights that lie one after the other in one storage are multiplied as one matrix. Their results,
// those results' gradients, and their FP32 sums are then parts of one tensor too.
namespace muond::ops {

// How many of the first weights lie so, and train alike. It is at least 1.
[[nodiscard]] std::size_t count_joined(std::span<const Weight> weights);

// A view of joined weights as [all their rows, cols].
[[nodiscard]] at::Tensor joined_values(std::span<const Weight> weights);

// The same for their sums, or undefined if those have not been started.
[[nodiscard]] at::Tensor joined_sum(std::span<const Weight> weights);
// Gives each weight its rows of `sum`, which is new.
void start_sums(std::span<const Weight> weights, const at::Tensor& sum);

// The columns of `result` that each weight gave.
[[nodiscard]] std::vector<at::Tensor> split_columns(const at::Tensor& result,
                                                    std::span<const Weight> weights);
// One view of matrices that are neighbouring columns of a wider one; otherwise undefined.
[[nodiscard]] at::Tensor view_side_by_side(std::span<const at::Tensor> parts);
// The parts side by side: a view where they lie so, or else a copy.
[[nodiscard]] at::Tensor join_columns(std::span<const at::Tensor> parts);

}  // namespace muond::ops
