#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <vector>

#include "core/sharding/element_order.h"
#include "core/sharding/shard_plan.h"

namespace muond {

// Which part of a parameter, of its gradient and of its state each rank of another trainer holds.
struct TrainerLayout {
  c10::ScalarType type = c10::kFloat;
  // The parameter's shape, or its count of elements, of which the boxes are then ranges.
  std::vector<std::int64_t> shape;
  // By rank. They cover the shape once.
  std::vector<Box> boxes;

  // One of the boxes, in the terms of `order.regions_of_rows`.
  [[nodiscard]] std::vector<Region> regions(const Box& held, const ElementOrder& order) const;
  [[nodiscard]] bool has_ranges() const { return shape.size() == 1; }
  // For ranges: gives each row to the rank that holds its first element. A row that goes on
  // at another rank is a run of its own, so that only it has to travel.
  [[nodiscard]] std::vector<RowRun> rows_in_place(std::int64_t cols) const;
};

}  // namespace muond
