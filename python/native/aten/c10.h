#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/device.h>
#include <torch/headeronly/core/MemoryFormat.h>
#include <torch/headeronly/core/ScalarType.h>
#include <torch/headeronly/util/HeaderOnlyArrayRef.h>

#include <functional>
#include <numeric>
#include <optional>
#include <vector>

#include "core/base/join_words.h"

#define TORCH_CHECK STD_TORCH_CHECK
#define RECORD_USER_SCOPE(name) const c10::ProfiledScope profiled_scope(name)

// The small things of c10 that the step uses. tensor.h says why they are here.
// NOLINTBEGIN(readability-identifier-naming)
namespace c10 {

using Device = torch::stable::Device;
using IntArrayRef = HeaderOnlyArrayRef<std::int64_t>;
using DimVector = std::vector<std::int64_t>;
struct StorageImpl;

inline constexpr ScalarType kByte = ScalarType::Byte;
inline constexpr ScalarType kShort = ScalarType::Short;
inline constexpr ScalarType kLong = ScalarType::Long;
inline constexpr ScalarType kHalf = ScalarType::Half;
inline constexpr ScalarType kBFloat16 = ScalarType::BFloat16;
inline constexpr ScalarType kFloat = ScalarType::Float;
inline constexpr ScalarType kDouble = ScalarType::Double;

[[nodiscard]] inline std::size_t elementSize(ScalarType type) {
  return aoti_torch_dtype_element_size(
      torch::stable::detail::to<std::int32_t>(torch::stable::detail::from(type)));
}

[[nodiscard]] inline std::int64_t sum_integers(IntArrayRef numbers) {
  return std::reduce(numbers.begin(), numbers.end());
}

[[nodiscard]] inline std::int64_t multiply_integers(IntArrayRef numbers) {
  return std::reduce(numbers.begin(), numbers.end(), std::int64_t{1}, std::multiplies());
}

[[nodiscard]] inline DimVector contiguous_strides(IntArrayRef sizes) {
  DimVector strides(sizes.size(), 1);
  for (std::size_t dim = sizes.size(); dim-- > 1;)
    strides[dim - 1] = strides[dim] * std::max<std::int64_t>(sizes[dim], 1);
  return strides;
}

template <typename Items>
[[nodiscard]] std::string Join(const char* between, const Items& items) {
  std::string text;
  for (const char* before = ""; const auto& item : items)
    text += muond::join_words(std::exchange(before, between), item);
  return text;
}

class DeviceGuard {
 public:
  explicit DeviceGuard(Device device) {
    if (!device.is_cpu()) guard_.emplace(device.index());
  }

 private:
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
};

class ProfiledScope {
 public:
  explicit ProfiledScope(const char* name) {
    TORCH_ERROR_CODE_CHECK(aoti_record_function_start(name, nullptr, nullptr, 0, &scope_));
  }
  ProfiledScope(const ProfiledScope&) = delete;
  ProfiledScope& operator=(const ProfiledScope&) = delete;
  ~ProfiledScope() { aoti_record_function_end(scope_); }

 private:
  AtenRecordFunctionHandle scope_ = nullptr;
};

}  // namespace c10
// NOLINTEND(readability-identifier-naming)
