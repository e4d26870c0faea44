#include "core/sharding/box.h"

#include <c10/util/accumulate.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <numeric>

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

Region Region::dense(const Box& box) {
  const c10::DimVector strides = c10::contiguous_strides(box.sizes);
  Region region{box, {strides.begin(), strides.end()}};
  region.origin = -region.start_of(box);
  return region;
}

std::vector<Region> Region::of_range(std::int64_t first, std::int64_t count,
                                     const std::vector<std::int64_t>& shape) {
  const Region whole = dense(Box::whole(shape));
  std::vector<Region> regions;
  for (const Box& box : boxes_of(first, count, shape))
    regions.push_back({box, whole.strides, -first});
  return regions;
}

std::int64_t Region::start_of(const Box& part) const {
  return std::inner_product(strides.begin(), strides.end(), part.offsets.begin(), origin);
}

at::Tensor Region::view(const at::Tensor& buffer, const Box& part) const {
  return buffer.as_strided(part.sizes, strides, buffer.storage_offset() + start_of(part));
}

}  // namespace muond
