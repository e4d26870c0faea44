#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <vector>

#include "core/sharding/element_order.h"
#include "core/sharding/shard_plan.h"

namespace muond {

// Which part of a parameter, and of its gradient, each rank of another trainer holds.
struct TrainerLayout {
  c10::ScalarType type = c10::kFloat;
  // The parameter's shape, or its count of elements, of which the boxes are then ranges.
  std::vector<std::int64_t> shape;
  // By rank. Two boxes are equal or apart, and together they cover the shape. Without any, every
  // rank holds all of it.
  std::vector<Box> boxes;

  [[nodiscard]] Box box(int rank) const;
  // One of the boxes, in the terms of `order.regions_of_rows`.
  [[nodiscard]] std::vector<Region> regions(const Box& held, const ElementOrder& order) const;
  // Whether the ranks hold ranges, and no two the same element.
  [[nodiscard]] bool is_partition() const;
  // For a partition: gives each row to the rank that holds its first element. A row that goes on
  // at another rank is a run of its own, so that only it has to travel.
  [[nodiscard]] std::vector<RowRun> rows_in_place(std::int64_t cols) const;
};

}  // namespace muond
