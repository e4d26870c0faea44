#include "core/sharding/element_order.h"

#include <c10/util/accumulate.h>

#include <algorithm>

namespace muond {
namespace {

using Numbers = ElementOrder::Numbers;

// Cuts one axis of `region` into [groups, period]. Along it, the region's elements are those of a
// run that takes `length` places from `start` on in each period, counted from `from` on.
void split_axis(const Region& region, std::int64_t axis, std::int64_t groups, std::int64_t start,
                std::int64_t length, std::int64_t from, std::vector<Region>& into) {
  const std::int64_t first = std::max(region.box.offsets[axis], from);
  const std::int64_t end =
      std::min(region.box.offsets[axis] + region.box.sizes[axis], from + groups * length);
  const std::int64_t stride = region.strides[axis];
  for (const Box& lines : boxes_of(first - from, end - first, {groups, length})) {
    Region part = region;
    const auto replace = [&](Numbers& numbers, std::int64_t outer, std::int64_t inner) {
      numbers[axis] = inner;
      numbers.insert(numbers.begin() + axis, outer);
    };
    replace(part.box.offsets, lines.offsets[0], start + lines.offsets[1]);
    replace(part.box.sizes, lines.sizes[0], lines.sizes[1]);
    replace(part.strides, length * stride, stride);
    part.origin += (from - start) * stride;
    into.push_back(std::move(part));
  }
}

}  // namespace

ElementOrder ElementOrder::of(Numbers shape, Numbers axes, std::int64_t interleaved_axis,
                              Numbers interleaved) {
  if (interleaved.size() < 2 || c10::sum_integers(interleaved) == shape[interleaved_axis]) {
    interleaved.clear();
    interleaved_axis = 0;
  }
  Numbers long_axes = axes;
  std::erase_if(long_axes, [&](std::int64_t axis) { return shape[axis] == 1; });
  if (interleaved.empty() && std::ranges::is_sorted(long_axes)) return {};
  return {std::move(shape), std::move(axes), interleaved_axis, std::move(interleaved)};
}

void ElementOrder::to_rows(const at::Tensor& stored, const at::Tensor& rows) const {
  const Region whole = Region::dense(Box::whole(split_shape()));
  for (const Region& region : regions_of_rows(0, stored.numel()))
    region.view(rows, region.box).copy_(whole.view(stored, region.box));
}

void ElementOrder::to_stored(const at::Tensor& rows, const at::Tensor& stored) const {
  const Region whole = Region::dense(Box::whole(split_shape()));
  for (const Region& region : regions_of_rows(0, stored.numel()))
    whole.view(stored, region.box).copy_(region.view(rows, region.box));
}

Numbers ElementOrder::split_shape() const {
  Numbers split = shape;
  if (interleaved.empty()) return split;
  const std::int64_t period = c10::sum_integers(interleaved);
  split[interleaved_axis] /= period;
  split.insert(split.begin() + interleaved_axis + 1, period);
  return split;
}

std::vector<Region> ElementOrder::regions_of_rows(std::int64_t first, std::int64_t count) const {
  Numbers ordered_shape;
  for (const std::int64_t axis : axes) ordered_shape.push_back(shape[axis]);
  const auto by_stored_axis = [&](const Numbers& ordered) {
    Numbers stored(axes.size());
    for (std::size_t place = 0; place < axes.size(); ++place) stored[axes[place]] = ordered[place];
    return stored;
  };
  std::vector<Region> regions;
  for (const Region& ordered : Region::of_range(first, count, ordered_shape)) {
    const Region region{{by_stored_axis(ordered.box.offsets), by_stored_axis(ordered.box.sizes)},
                        by_stored_axis(ordered.strides),
                        ordered.origin};
    if (interleaved.empty()) regions.push_back(region);
    for (std::int64_t start = 0; const std::int64_t length : interleaved) {
      const std::int64_t groups = split_shape()[interleaved_axis];
      split_axis(region, interleaved_axis, groups, start, length, groups * start, regions);
      start += length;
    }
  }
  return regions;
}

std::vector<Region> ElementOrder::regions_of_block(const Box& block) const {
  if (interleaved.empty()) return {Region::dense(block)};
  std::vector<Region> regions;
  split_axis(Region::dense(block), interleaved_axis, split_shape()[interleaved_axis], 0,
             c10::sum_integers(interleaved), 0, regions);
  return regions;
}

}  // namespace muond
