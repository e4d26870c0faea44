#include "core/sharding/trainer_layout.h"

namespace muond {

std::vector<Region> TrainerLayout::regions(const Box& held, const ElementOrder& order) const {
  if (!order.moves_elements()) return {Region::dense(held)};
  if (shape.size() > 1) return order.regions_of_block(held);
  return Region::of_range(held.offsets[0], held.sizes[0], order.split_shape());
}

std::vector<RowRun> TrainerLayout::rows_in_place(std::int64_t cols) const {
  std::vector<RowRun> runs;
  for (int rank = 0; const Box& range : boxes) {
    const std::int64_t first_row = (range.offsets[0] + cols - 1) / cols;
    const std::int64_t end = range.offsets[0] + range.sizes[0];
    if (end / cols > first_row) runs.push_back({rank, first_row, end / cols - first_row});
    if (end % cols > 0 && end / cols >= first_row) runs.push_back({rank, end / cols, 1});
    ++rank;
  }
  return runs;
}

}  // namespace muond
