#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <cstring>
#include <span>
#include <utility>

#include "python/native/aten/c10.h"

// The part of ATen's C++ that the optimizer's step uses, on LibTorch's stable ABI. ATen's own
// classes change with each release of PyTorch. So muond.torch's library compiles the step's sources
// against this header, which CMakeLists.txt puts in the place of ATen's, and then loads into any
// PyTorch from 2.11 on. Each call means what ATen's does, and ends in the same kernel.
// NOLINTBEGIN(readability-identifier-naming)
namespace at {

using namespace c10;
using torch::stable::parallel_for;

class TensorOptions {
 public:
  TensorOptions() = default;
  TensorOptions(ScalarType given) : type(given) {}
  explicit TensorOptions(Device given) : place(given) {}

  [[nodiscard]] TensorOptions dtype(ScalarType other) const {
    TensorOptions changed = *this;
    changed.type = other;
    return changed;
  }
  [[nodiscard]] TensorOptions pinned_memory(bool pins) const {
    TensorOptions changed = *this;
    changed.is_pinned = pins;
    return changed;
  }

  Device place = kCPU;
  ScalarType type = kFloat;
  bool is_pinned = false;
};

[[nodiscard]] inline TensorOptions device(Device place) { return TensorOptions(place); }
[[nodiscard]] inline TensorOptions dtype(ScalarType type) { return type; }

class Tensor {
 public:
  Tensor() = default;
  Tensor(std::optional<torch::stable::Tensor> held) : held_(std::move(held)) {}
  Tensor(torch::stable::Tensor held) : held_(std::move(held)) {}

  [[nodiscard]] const torch::stable::Tensor& stable() const { return held_.value(); }

  [[nodiscard]] bool defined() const { return held_.has_value(); }
  [[nodiscard]] bool is_same(const Tensor& other) const {
    return stable().get() == other.stable().get();
  }
  [[nodiscard]] std::int64_t dim() const { return stable().dim(); }
  [[nodiscard]] std::int64_t numel() const { return stable().numel(); }
  [[nodiscard]] IntArrayRef sizes() const { return stable().sizes(); }
  [[nodiscard]] IntArrayRef strides() const { return stable().strides(); }
  [[nodiscard]] std::int64_t size(std::int64_t axis) const { return stable().size(axis); }
  [[nodiscard]] std::int64_t stride(std::int64_t axis) const { return stable().stride(axis); }
  [[nodiscard]] std::int64_t storage_offset() const { return stable().storage_offset(); }
  [[nodiscard]] bool is_contiguous() const { return stable().is_contiguous(); }
  [[nodiscard]] ScalarType scalar_type() const { return stable().scalar_type(); }
  [[nodiscard]] std::int64_t element_size() const { return stable().element_size(); }
  [[nodiscard]] Device device() const { return stable().device(); }
  [[nodiscard]] bool is_cpu() const { return stable().is_cpu(); }
  [[nodiscard]] TensorOptions options() const { return at::device(device()).dtype(scalar_type()); }

  [[nodiscard]] void* data_ptr() const { return stable().mutable_data_ptr(); }
  [[nodiscard]] const void* const_data_ptr() const { return stable().const_data_ptr(); }
  template <typename T>
  [[nodiscard]] T* data_ptr() const {
    return stable().mutable_data_ptr<T>();
  }
  template <typename T>
  [[nodiscard]] const T* const_data_ptr() const {
    return stable().const_data_ptr<T>();
  }
  template <typename T>
  [[nodiscard]] T item() const {
    const bool is_float = is_cpu() && scalar_type() == kFloat;
    return is_float ? static_cast<T>(*const_data_ptr<float>())
                    : *to(kCPU, CppTypeToScalarType<T>::value).template const_data_ptr<T>();
  }

  // Views, in views.cpp. Axes count from 0, and only a contiguous tensor takes another shape.
  [[nodiscard]] Tensor as_strided(IntArrayRef sizes, IntArrayRef strides,
                                  std::int64_t offset) const;
  [[nodiscard]] Tensor view(IntArrayRef sizes) const;
  [[nodiscard]] Tensor view(ScalarType type) const;
  [[nodiscard]] Tensor slice(std::int64_t axis, std::int64_t first, std::optional<std::int64_t> end,
                             std::int64_t step = 1) const;
  [[nodiscard]] Tensor narrow(std::int64_t axis, std::int64_t first, std::int64_t count) const;
  [[nodiscard]] Tensor select(std::int64_t axis, std::int64_t index) const;
  [[nodiscard]] Tensor operator[](std::int64_t index) const { return select(0, index); }
  [[nodiscard]] Tensor mT() const;
  [[nodiscard]] Tensor t() const { return mT(); }
  [[nodiscard]] Tensor diagonal(std::int64_t offset, std::int64_t rows, std::int64_t cols) const;

  // All below is in operators.cpp.
  [[nodiscard]] Tensor new_empty(IntArrayRef sizes, std::optional<ScalarType> type = {}) const;
  [[nodiscard]] Tensor clone(MemoryFormat format = MemoryFormat::Preserve) const;
  [[nodiscard]] Tensor contiguous() const;
  [[nodiscard]] Tensor pin_memory() const;
  [[nodiscard]] Tensor to(Device place, ScalarType type, bool non_blocking = false,
                          bool copy = false) const;
  [[nodiscard]] Tensor to(Device place, bool non_blocking = false) const;
  [[nodiscard]] Tensor to(ScalarType type) const { return to(device(), type); }

  const Tensor& copy_(const Tensor& from) const;
  const Tensor& fill_(double value) const;
  const Tensor& zero_() const;
  const Tensor& add_(const Tensor& other, double factor = 1) const;
  const Tensor& add_(double other) const;
  const Tensor& mul_(double factor) const;
  const Tensor& div_(const Tensor& divisors) const;
  const Tensor& sqrt_() const;
  const Tensor& logical_and_(const Tensor& other) const;
  const Tensor& nan_to_num_(double nan, double above, double below) const;
  const Tensor& clamp_(double least, double most) const;
  // The stable ABI cannot pass this one's factor, so here the product is rounded apart.
  const Tensor& addcmul_(const Tensor& a, const Tensor& b, double factor) const;
  // Only on the CPU.
  const Tensor& addmm_(const Tensor& a, const Tensor& b, double beta, double alpha) const;

  [[nodiscard]] Tensor mul(double factor) const;
  [[nodiscard]] Tensor div(const Tensor& divisors) const;
  [[nodiscard]] Tensor sqrt() const;
  [[nodiscard]] Tensor clamp_min(double least) const;
  [[nodiscard]] Tensor eq(const Tensor& other) const;
  [[nodiscard]] Tensor gt(double bound) const;
  [[nodiscard]] Tensor lt(double bound) const;
  [[nodiscard]] Tensor sum(std::int64_t axis) const;
  [[nodiscard]] Tensor min() const;
  [[nodiscard]] Tensor max() const;
  [[nodiscard]] Tensor mm(const Tensor& other) const;
  [[nodiscard]] Tensor bmm(const Tensor& other) const;
  [[nodiscard]] Tensor index_select(std::int64_t axis, const Tensor& places) const;
  [[nodiscard]] Tensor repeat(IntArrayRef times) const;

 private:
  std::optional<torch::stable::Tensor> held_;
};

[[nodiscard]] Tensor empty(IntArrayRef sizes, const TensorOptions& options);
[[nodiscard]] Tensor empty_like(const Tensor& other, std::optional<ScalarType> type = {});
[[nodiscard]] Tensor full(IntArrayRef sizes, double value, const TensorOptions& options);
[[nodiscard]] Tensor zeros(IntArrayRef sizes, const TensorOptions& options);
[[nodiscard]] Tensor cat(const std::vector<Tensor>& tensors, std::int64_t axis);
[[nodiscard]] Tensor stack(const std::vector<Tensor>& tensors, std::int64_t axis);
[[nodiscard]] Tensor constant_pad_nd(const Tensor& tensor, IntArrayRef pads);
[[nodiscard]] Tensor linalg_eigvalsh(const Tensor& matrices);
void where_out(const Tensor& out, const Tensor& condition, const Tensor& yes, const Tensor& no);

template <typename Numbers>
[[nodiscard]] Tensor tensor(const Numbers& numbers) {
  using Number = Numbers::value_type;
  Tensor copy = empty({std::ssize(numbers)}, CppTypeToScalarType<Number>::value);
  std::ranges::copy(numbers, copy.data_ptr<Number>());
  return copy;
}

[[nodiscard]] inline int get_num_threads() {
  return static_cast<int>(torch::stable::get_num_threads());
}
[[nodiscard]] std::string get_cpu_capability();

}  // namespace at
// NOLINTEND(readability-identifier-naming)
