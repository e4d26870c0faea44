#include "core/sharding/trainer_layout.h"

#include <c10/util/accumulate.h>

#include <algorithm>

namespace muond {

std::int64_t Box::elements() const { return c10::multiply_integers(sizes); }

Box Box::overlap(const Box& other) const {
  Box both = *this;
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    const std::int64_t end =
        std::min(offsets[dim] + sizes[dim], other.offsets[dim] + other.sizes[dim]);
    both.offsets[dim] = std::max(offsets[dim], other.offsets[dim]);
    both.sizes[dim] = std::max<std::int64_t>(0, end - both.offsets[dim]);
  }
  return both;
}

std::vector<Box> boxes_of(std::int64_t first, std::int64_t count,
                          const std::vector<std::int64_t>& shape) {
  std::vector<Box> boxes;
  for (const std::int64_t end = first + count; first < end; first += boxes.back().elements()) {
    Box& box = boxes.emplace_back(shape, shape);
    // From the last dimension on, the box grows for as long as it spans each one whole.
    bool grows = true;
    std::int64_t stride = 1;
    for (std::size_t dim = shape.size(); dim-- > 0; stride *= shape[dim]) {
      box.offsets[dim] = first / stride % shape[dim];
      const std::int64_t room = std::min(shape[dim] - box.offsets[dim], (end - first) / stride);
      box.sizes[dim] = grows ? room : 1;
      grows = grows && room == shape[dim];
    }
  }
  return boxes;
}

Box TrainerLayout::box(int rank) const {
  return boxes.empty() ? Box{std::vector<std::int64_t>(shape.size()), shape} : boxes[rank];
}

bool TrainerLayout::is_partition() const {
  std::int64_t held = 0;
  for (const Box& own : boxes) held += own.elements();
  return shape.size() == 1 && !boxes.empty() && held == shape.front();
}

std::vector<RowRun> TrainerLayout::rows_in_place(std::int64_t cols) const {
  std::vector<RowRun> runs;
  for (int rank = 0; const Box& own : boxes) {
    const std::int64_t first_row = (own.offsets[0] + cols - 1) / cols;
    const std::int64_t end = own.offsets[0] + own.sizes[0];
    if (end / cols > first_row) runs.push_back({rank, first_row, end / cols - first_row});
    if (end % cols > 0 && end / cols >= first_row) runs.push_back({rank, end / cols, 1});
    ++rank;
  }
  return runs;
}

}  // namespace muond
