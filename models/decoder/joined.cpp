#include "models/decoder/joined.h"

#include <ATen/core/functional.h>
#include <ATen/ops/cat.h>

namespace muond::ops {
namespace {

std::vector<std::int64_t> row_counts(std::span<const Weight> weights) {
  std::vector<std::int64_t> counts;
  counts.reserve(weights.size());
  for (const Weight& weight : weights) counts.push_back(weight.values.size(0));
  return counts;
}

// The matrix that starts as `first` does, and has the rows of all `weights`.
at::Tensor extended(const at::Tensor& first, std::span<const Weight> weights) {
  if (weights.size() == 1) return first;
  std::int64_t rows = 0;
  for (const Weight& weight : weights) rows += weight.values.size(0);
  return first.as_strided({rows, first.size(1)}, {first.size(1), 1});
}

}  // namespace

std::size_t count_joined(std::span<const Weight> weights) {
  const auto are_apart = [](const Weight& first, const Weight& second) {
    const at::Tensor& a = first.values;
    const at::Tensor& b = second.values;
    return !a.is_alias_of(b) || a.storage_offset() + a.numel() != b.storage_offset() ||
           a.size(1) != b.size(1) || (first.sum == nullptr) != (second.sum == nullptr);
  };
  const auto last = std::ranges::adjacent_find(weights, are_apart);
  return last == weights.end() ? weights.size() : last - weights.begin() + 1;
}

at::Tensor joined_values(std::span<const Weight> weights) {
  return extended(weights.front().values, weights);
}

at::Tensor joined_sum(std::span<const Weight> weights) {
  const at::Tensor& first = *weights.front().sum;
  return first.defined() ? extended(first, weights) : first;
}

void start_sums(std::span<const Weight> weights, const at::Tensor& sum) {
  for (std::size_t index = 0; const at::Tensor& rows : sum.split_with_sizes(row_counts(weights)))
    *weights[index++].sum = rows.variable_data();
}

// Autograd must not take the parts for views, since their gradients come back one by one.
std::vector<at::Tensor> split_columns(const at::Tensor& result, std::span<const Weight> weights) {
  return c10::fmap(result.split_with_sizes(row_counts(weights), 1),
                   [](const at::Tensor& part) { return part.variable_data(); });
}

at::Tensor view_side_by_side(std::span<const at::Tensor> parts) {
  const at::Tensor& first = parts.front();
  if (parts.size() == 1) return first;
  std::int64_t cols = 0;
  for (const at::Tensor& part : parts) {
    if (!part.is_alias_of(first) || part.strides() != first.strides() || part.stride(1) != 1 ||
        part.storage_offset() != first.storage_offset() + cols)
      return {};
    cols += part.size(1);
  }
  return first.as_strided({first.size(0), cols}, {std::max(cols, first.stride(0)), 1});
}

at::Tensor join_columns(std::span<const at::Tensor> parts) {
  at::Tensor view = view_side_by_side(parts);
  return view.defined() ? view : at::cat({parts.data(), parts.size()}, 1);
}

}  // namespace muond::ops
