#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <vector>

#include "core/sharding/shard_plan.h"

namespace muond {

// A block of a tensor: a range along each dimension.
struct Box {
  std::vector<std::int64_t> offsets;
  std::vector<std::int64_t> sizes;

  [[nodiscard]] std::int64_t elements() const;
  [[nodiscard]] Box overlap(const Box& other) const;
  bool operator==(const Box&) const = default;
};

// The few boxes, in storage order, that make up `count` elements from `first` on.
[[nodiscard]] std::vector<Box> boxes_of(std::int64_t first, std::int64_t count,
                                        const std::vector<std::int64_t>& shape);

// Which part of a parameter, and of its gradient, each rank of another trainer holds.
struct TrainerLayout {
  c10::ScalarType type = c10::kFloat;
  // Any shape with the parameter's elements. With one dimension, the boxes are ranges.
  std::vector<std::int64_t> shape;
  // By rank. Two boxes are equal or apart, and together they cover the shape. Without any, every
  // rank holds all of it.
  std::vector<Box> boxes;

  [[nodiscard]] Box box(int rank) const;
  // Whether the ranks hold ranges, and no two the same element.
  [[nodiscard]] bool is_partition() const;
  // For a partition: gives each row to the rank that holds its first element. A row that goes on
  // at another rank is a run of its own, so that only it has to travel.
  [[nodiscard]] std::vector<RowRun> rows_in_place(std::int64_t cols) const;
};

}  // namespace muond
