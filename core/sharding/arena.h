#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstdint>

namespace muond {

// Lays tensors out in one allocation, each on a boundary that does not depend on its neighbours: a
// BLAS may choose its path, and so its rounding, by alignment. `reserve` all, `allocate`, `view`.
class Arena {
 public:
  // Returns the offset to pass to `view`.
  [[nodiscard]] std::int64_t reserve(std::int64_t elements, at::ScalarType type) {
    const std::int64_t offset = next_;
    next_ += (bytes(elements, type) + kAlignment - 1) / kAlignment * kAlignment;
    size_ = std::max(size_, next_);
    return offset;
  }

  // Later reservations share memory with the earlier ones.
  void rewind() { next_ = 0; }

  void allocate(at::Device device) {
    memory_ = at::empty({size_}, at::device(device).dtype(at::kByte));
  }

  // One-dimensional.
  [[nodiscard]] at::Tensor view(std::int64_t offset, std::int64_t elements,
                                at::ScalarType type) const {
    return memory_.narrow(0, offset, bytes(elements, type)).view(type);
  }

 private:
  static constexpr std::int64_t kAlignment = 256;

  static std::int64_t bytes(std::int64_t elements, at::ScalarType type) {
    return elements * static_cast<std::int64_t>(at::elementSize(type));
  }

  std::int64_t next_ = 0;
  std::int64_t size_ = 0;
  at::Tensor memory_;
};

}  // namespace muond
