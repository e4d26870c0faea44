#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "core/sharding/box.h"

namespace muond {

// How the elements of a model's tensor are reordered into the optimizer's rows. Muon needs each
// matrix as consecutive rows of [outputs, inputs], and a model may store it transposed, or
// interleaved with others. An empty order leaves the tensor as it is stored.
struct ElementOrder {
  using Numbers = std::vector<std::int64_t>;

  // Empty unless some element moves.
  [[nodiscard]] static ElementOrder of(Numbers shape, Numbers axes,
                                       std::int64_t interleaved_axis = 0, Numbers interleaved = {});

  [[nodiscard]] bool moves_elements() const { return !axes.empty(); }

  // Both take and give any shape with the tensor's elements, contiguous.
  void to_rows(const at::Tensor& stored, const at::Tensor& rows) const;
  void to_stored(const at::Tensor& rows, const at::Tensor& stored) const;

  // The stored shape, with the interleaved axis cut in two: its groups, and a group's lines.
  [[nodiscard]] Numbers split_shape() const;
  // Where the `count` elements from `first` on in the optimizer's order lie in that shape. The
  // regions' offsets count from `first`.
  [[nodiscard]] std::vector<Region> regions_of_rows(std::int64_t first, std::int64_t count) const;
  // The same for a block of the stored shape, in memory of its own.
  [[nodiscard]] std::vector<Region> regions_of_block(const Box& block) const;

  bool operator==(const ElementOrder&) const = default;

  // The tensor's shape as it is stored.
  Numbers shape;
  // The stored axes, in the optimizer's order.
  Numbers axes;
  // If there are any: along this stored axis, runs of these lengths take turns. The optimizer has
  // all of the first runs together, then all of the second, and so on.
  std::int64_t interleaved_axis = 0;
  Numbers interleaved;
};

}  // namespace muond
