#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

#include "core/base/error.h"
#include "python/native/aten/dispatch.h"

namespace at {
namespace {

using muond::dispatch;
constexpr std::nullopt_t kNone = std::nullopt;

// For an operator that only allocates, and perhaps copies. Its arguments are sound, so it can fail
// only for memory.
template <typename... Arguments>
Tensor allocate(const char* name, const char* overload, const Arguments&... arguments) {
  try {
    return dispatch(name, overload, arguments...);
  } catch (const std::runtime_error& error) {
    throw muond::Error(muond::ErrorKind::kOutOfMemory,
                       muond::join_words("out of memory: ", error.what()));
  }
}

// The stable ABI passes no Scalar. ATen itself turns one into such a tensor, which kernels on any
// device read on the host, and which leaves the type of the result to the other operand.
Tensor number(double value) { return tensor(std::array{value})[0]; }

}  // namespace

Tensor empty(IntArrayRef sizes, const TensorOptions& options) {
  return allocate("aten::empty", "memory_format", sizes, std::optional(options.type), kNone,
                  std::optional(options.place), std::optional(options.is_pinned), kNone);
}

Tensor empty_like(const Tensor& other, std::optional<ScalarType> type) {
  return allocate("aten::empty_like", "", other, type, kNone, kNone, kNone, kNone);
}

Tensor full(IntArrayRef sizes, double value, const TensorOptions& options) {
  return empty(sizes, options).fill_(value);
}

Tensor zeros(IntArrayRef sizes, const TensorOptions& options) {
  return empty(sizes, options).zero_();
}

Tensor Tensor::new_empty(IntArrayRef sizes, std::optional<ScalarType> type) const {
  return empty(sizes, options().dtype(type.value_or(scalar_type())));
}

Tensor Tensor::clone(MemoryFormat format) const {
  return allocate("aten::clone", "", *this, std::optional(format));
}

Tensor Tensor::contiguous() const {
  return is_contiguous() ? *this : clone(MemoryFormat::Contiguous);
}

Tensor Tensor::pin_memory() const {
  return empty(sizes(), options().pinned_memory(true)).copy_(*this);
}

Tensor Tensor::to(Device place, ScalarType type, bool non_blocking, bool copy) const {
  if (!copy && type == scalar_type() && place == device()) return *this;
  return allocate("aten::_to_copy", "", *this, std::optional(type), kNone, std::optional(place),
                  kNone, non_blocking, kNone);
}

Tensor Tensor::to(Device place, bool non_blocking) const {
  return to(place, scalar_type(), non_blocking);
}

const Tensor& Tensor::copy_(const Tensor& from) const {
  if (!is_same(from)) dispatch("aten::copy_", "", *this, from, /*non_blocking=*/false);
  return *this;
}

const Tensor& Tensor::fill_(double value) const {
  muond::check_status(aoti_torch_aten_fill__Scalar(stable().get(), value), "aten::fill_");
  return *this;
}

const Tensor& Tensor::zero_() const {
  dispatch("aten::zero_", "", *this);
  return *this;
}

// The stable ABI has only a subtraction with a factor, which is ATen's addition with the opposite.
const Tensor& Tensor::add_(const Tensor& other, double factor) const {
  return copy_(torch::stable::subtract(stable(), other.stable(), -factor));
}

const Tensor& Tensor::add_(double other) const { return add_(number(other)); }

const Tensor& Tensor::mul_(double factor) const {
  dispatch("aten::mul_", "Tensor", *this, number(factor));
  return *this;
}

const Tensor& Tensor::div_(const Tensor& divisors) const {
  dispatch("aten::div_", "Tensor", *this, divisors);
  return *this;
}

const Tensor& Tensor::sqrt_() const {
  dispatch("aten::sqrt_", "", *this);
  return *this;
}

const Tensor& Tensor::logical_and_(const Tensor& other) const {
  dispatch("aten::logical_and_", "", *this, other);
  return *this;
}

const Tensor& Tensor::nan_to_num_(double nan, double above, double below) const {
  dispatch("aten::nan_to_num_", "", *this, std::optional(nan), std::optional(above),
           std::optional(below));
  return *this;
}

const Tensor& Tensor::clamp_(double least, double most) const {
  return copy_(dispatch("aten::minimum", "", clamp_min(least), number(most)));
}

const Tensor& Tensor::addcmul_(const Tensor& a, const Tensor& b, double factor) const {
  return add_(dispatch("aten::mul", "Tensor", a, b), factor);
}

const Tensor& Tensor::addmm_(const Tensor& a, const Tensor& b, double beta, double alpha) const {
  muond::check_status(aoti_torch_cpu_addmm_out(stable().get(), stable().get(), a.stable().get(),
                                               b.stable().get(), beta, alpha),
                      "aten::addmm_");
  return *this;
}

Tensor Tensor::mul(double factor) const {
  return dispatch("aten::mul", "Tensor", *this, number(factor));
}

Tensor Tensor::div(const Tensor& divisors) const {
  return dispatch("aten::div", "Tensor", *this, divisors);
}

Tensor Tensor::sqrt() const { return dispatch("aten::sqrt", "", *this); }

Tensor Tensor::clamp_min(double least) const {
  return dispatch("aten::maximum", "", *this, number(least));
}

Tensor Tensor::eq(const Tensor& other) const {
  return dispatch("aten::eq", "Tensor", *this, other);
}

Tensor Tensor::gt(double bound) const {
  return dispatch("aten::gt", "Tensor", *this, number(bound));
}

Tensor Tensor::lt(double bound) const {
  return dispatch("aten::lt", "Tensor", *this, number(bound));
}

Tensor Tensor::sum(std::int64_t axis) const {
  return torch::stable::sum(stable(), IntArrayRef(axis));
}

Tensor Tensor::min() const { return dispatch("aten::min", "", *this); }
Tensor Tensor::max() const { return dispatch("aten::max", "", *this); }
Tensor Tensor::mm(const Tensor& other) const { return dispatch("aten::mm", "", *this, other); }
Tensor Tensor::bmm(const Tensor& other) const { return dispatch("aten::bmm", "", *this, other); }

Tensor Tensor::index_select(std::int64_t axis, const Tensor& places) const {
  return dispatch("aten::index_select", "", *this, axis, places);
}

Tensor Tensor::repeat(IntArrayRef times) const {
  return dispatch("aten::repeat", "", *this, times);
}

Tensor cat(const std::vector<Tensor>& tensors, std::int64_t axis) {
  return dispatch("aten::cat", "", tensors, axis);
}

Tensor stack(const std::vector<Tensor>& tensors, std::int64_t axis) {
  return dispatch("aten::stack", "", tensors, axis);
}

Tensor constant_pad_nd(const Tensor& tensor, IntArrayRef pads) {
  return torch::stable::pad(tensor.stable(), pads);
}

Tensor linalg_eigvalsh(const Tensor& matrices) {
  return dispatch("aten::linalg_eigvalsh", "", matrices, std::string("L"));
}

void where_out(const Tensor& out, const Tensor& condition, const Tensor& yes, const Tensor& no) {
  dispatch("aten::where", "self_out", condition, yes, no, out);
}

std::string get_cpu_capability() {
  return dispatch<std::string>("muond_python::cpu_capability", "");
}

}  // namespace at
