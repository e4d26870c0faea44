#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace muond {

// A block of a tensor: a range along each dimension.
struct Box {
  [[nodiscard]] static Box whole(const std::vector<std::int64_t>& shape) {
    return {std::vector<std::int64_t>(shape.size()), shape};
  }

  [[nodiscard]] std::int64_t elements() const;
  [[nodiscard]] Box overlap(const Box& other) const;
  bool operator==(const Box&) const = default;

  std::vector<std::int64_t> offsets;
  std::vector<std::int64_t> sizes;
};

// The few boxes, in storage order, that make up `count` elements from `first` on.
[[nodiscard]] std::vector<Box> boxes_of(std::int64_t first, std::int64_t count,
                                        const std::vector<std::int64_t>& shape);

// A box, and where a buffer holds it: the element at x lies at `origin + x . strides`.
struct Region {
  // In a buffer that holds just this box, row by row.
  [[nodiscard]] static Region dense(const Box& box);
  // The same for a buffer that holds `count` elements of `shape` from `first` on.
  [[nodiscard]] static std::vector<Region> of_range(std::int64_t first, std::int64_t count,
                                                    const std::vector<std::int64_t>& shape);

  // Where `part`, which lies within the box, starts in the buffer.
  [[nodiscard]] std::int64_t start_of(const Box& part) const;
  [[nodiscard]] at::Tensor view(const at::Tensor& buffer, const Box& part) const;

  Box box;
  std::vector<std::int64_t> strides;
  std::int64_t origin = 0;
};

}  // namespace muond
