#pragma once

#include <c10/util/BFloat16.h>

#include <bit>
#include <cstdint>

// Functions of one element, for a GPU or for a loop that a compiler can vectorize.
namespace muond::ops {

// BF16's own conversions go through a struct and a branch, either of which keeps a loop scalar.
C10_HOST_DEVICE inline float get(const float* place) { return *place; }
C10_HOST_DEVICE inline float get(const c10::BFloat16* place) {
  return std::bit_cast<float>(std::uint32_t{*reinterpret_cast<const std::uint16_t*>(place)} << 16);
}

C10_HOST_DEVICE inline void put(float* place, float value) { *place = value; }
C10_HOST_DEVICE inline void put(c10::BFloat16* place, float value) {
#ifdef __CUDA_ARCH__
  *place = value;
#else
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const std::uint32_t is_nan = (bits & 0x7fffffff) > 0x7f800000 ? 0x7fff : 0;
  *reinterpret_cast<std::uint16_t*>(place) = static_cast<std::uint16_t>(nearest_even | is_nan);
#endif
}

// For x within 80 of 0, to about two units in the last place. It keeps a NaN.
C10_HOST_DEVICE inline float exp_in_range(float x) {
#ifdef __CUDA_ARCH__
  return expf(x);
#else
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
  const float shifted = x * 1.44269504F + kRounder;
  const float n = shifted - kRounder;
  const float r = x - n * 0.693359375F + n * 2.12194440e-4F;  // ln 2, in two parts.
  const float tail = 1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720 + r * (1.0F / 5040)));
  const float series = 1 + r * (1 + r * (0.5F + r * (1.0F / 6 + r * tail)));
  return series * std::bit_cast<float>((std::bit_cast<std::uint32_t>(shifted) + 127) << 23);
#endif
}

// A softmax's weight for x <= 0. Below 1e-26 it is 0, since products of such numbers are subnormal,
// and slow.
C10_HOST_DEVICE inline float softmax_weight(float x) {
  constexpr float kLeast = -60;
  const std::uint32_t kept = x < kLeast ? 0 : ~0U;
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(exp_in_range(x)) & kept);
}

C10_HOST_DEVICE inline float sigmoid(float x) {
  constexpr float kLimit = 80;
  const float from_below = x < -kLimit ? kLimit : -x;
  const float denominator = 1 + exp_in_range(from_below < -kLimit ? -kLimit : from_below);
#ifdef __CUDA_ARCH__
  return __fdividef(1, denominator);
#else
  return 1 / denominator;
#endif
}

// The run of neighbours that a row op's body handles at a time: here, a single element.
struct OneElement {
  static constexpr int kCount = 1;

  template <typename T>
  [[nodiscard]] C10_HOST_DEVICE float get(const T* place) const {
    return ops::get(place);
  }
  [[nodiscard]] C10_HOST_DEVICE float all(float value) const { return value; }
  // For the run that starts at `first`: 1 at `wanted`, and 0 elsewhere.
  [[nodiscard]] C10_HOST_DEVICE float one_at(std::int64_t first, std::int32_t wanted) const {
    return static_cast<std::int32_t>(first) == wanted ? 1.0F : 0.0F;
  }
};

}  // namespace muond::ops
