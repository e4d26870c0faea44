// A step makes thousands of views, so these work out their strides here and skip the dispatcher.
#include <algorithm>

#include "python/native/aten/dispatch.h"

namespace at {

Tensor Tensor::as_strided(IntArrayRef sizes, IntArrayRef strides, std::int64_t offset) const {
  AtenTensorHandle made = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(stable().get(), std::ssize(sizes),
                                                        sizes.data(), strides.data(),
                                                        offset - storage_offset(), &made));
  return torch::stable::Tensor(made);
}

Tensor Tensor::view(IntArrayRef sizes) const {
  DimVector shape = sizes.vec();
  const std::int64_t product = multiply_integers(shape);
  if (product < 0) *std::ranges::find(shape, -1) = numel() / -product;
  TORCH_CHECK(is_contiguous() && multiply_integers(shape) == numel(), "no view has this shape");
  return as_strided(shape, contiguous_strides(shape), storage_offset());
}

Tensor Tensor::view(ScalarType type) const {
  return type == scalar_type() ? *this : muond::dispatch("aten::view", "dtype", *this, type);
}

Tensor Tensor::slice(std::int64_t axis, std::int64_t first, std::optional<std::int64_t> end,
                     std::int64_t step) const {
  const std::int64_t last = end.value_or(size(axis));
  TORCH_CHECK(0 <= first && first <= last && last <= size(axis), "a slice lies outside its tensor");
  DimVector shape = sizes().vec();
  DimVector steps = strides().vec();
  shape[axis] = (last - first + step - 1) / step;
  steps[axis] *= step;
  return as_strided(shape, steps, storage_offset() + first * stride(axis));
}

Tensor Tensor::narrow(std::int64_t axis, std::int64_t first, std::int64_t count) const {
  return slice(axis, first, first + count);
}

Tensor Tensor::select(std::int64_t axis, std::int64_t index) const {
  const std::int64_t place = index < 0 ? index + size(axis) : index;
  TORCH_CHECK(0 <= place && place < size(axis), "an index lies outside its tensor");
  DimVector shape = sizes().vec();
  DimVector steps = strides().vec();
  shape.erase(shape.begin() + axis);
  steps.erase(steps.begin() + axis);
  return as_strided(shape, steps, storage_offset() + place * stride(axis));
}

Tensor Tensor::mT() const {
  DimVector shape = sizes().vec();
  DimVector steps = strides().vec();
  std::reverse(shape.end() - 2, shape.end());
  std::reverse(steps.end() - 2, steps.end());
  return as_strided(shape, steps, storage_offset());
}

Tensor Tensor::diagonal(std::int64_t offset, std::int64_t rows, std::int64_t cols) const {
  return muond::dispatch("aten::diagonal", "", *this, offset, rows, cols);
}

}  // namespace at
