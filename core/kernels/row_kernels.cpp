#include "core/kernels/row_kernels.h"

#include <c10/util/BFloat16.h>

#include <bit>
#include <cmath>

#include "core/kernels/vectorized.h"

namespace muond::ops {
namespace {

// BF16's own conversions go through a struct and a branch, either of which keeps a loop scalar.
inline float get(const float* place) { return *place; }
inline float get(const c10::BFloat16* place) {
  return std::bit_cast<float>(std::uint32_t{*reinterpret_cast<const std::uint16_t*>(place)} << 16);
}

inline void put(float* place, float value) { *place = value; }
inline void put(c10::BFloat16* place, float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const std::uint32_t is_nan = (bits & 0x7fffffff) > 0x7f800000 ? 0x7fff : 0;
  *reinterpret_cast<std::uint16_t*>(place) = static_cast<std::uint16_t>(nearest_even | is_nan);
}

// Accurate to about one unit in the last place. A call to the library's exp would keep a loop
// scalar.
inline float sigmoid(float x) {
  constexpr float kLimit = 80;
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
  const float from_below = x < -kLimit ? kLimit : -x;
  const float t = from_below < -kLimit ? -kLimit : from_below;
  const float shifted = t * 1.44269504F + kRounder;
  const float n = shifted - kRounder;
  const float r = t - n * 0.693359375F + n * 2.12194440e-4F;  // ln 2, in two parts.
  const float tail = 1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720 + r * (1.0F / 5040)));
  const float series = 1 + r * (1 + r * (0.5F + r * (1.0F / 6 + r * tail)));
  const auto power = std::bit_cast<float>((std::bit_cast<std::uint32_t>(shifted) + 127) << 23);
  return 1 / (1 + series * power);
}

template <typename Loop>
MUOND_VECTORIZED void vectorized(const Loop loop) {
  loop();
}

}  // namespace

template <typename T>
void RowKernels<T>::rms_norm(std::int64_t rows, std::int64_t cols, const T* x, const T* weight,
                             float eps, T* y, float* scales) {
  vectorized([=] {
    for (std::int64_t row = 0, at = 0; row < rows; ++row, at += cols) {
      float squares = 0;
#pragma omp simd reduction(+ : squares)
      for (std::int64_t i = 0; i < cols; ++i) squares += get(x + at + i) * get(x + at + i);
      const float scale = scales[row] = 1 / std::sqrt(squares / static_cast<float>(cols) + eps);
#pragma omp simd
      for (std::int64_t i = 0; i < cols; ++i)
        put(y + at + i, get(x + at + i) * scale * get(weight + i));
    }
  });
}

template <typename T>
void RowKernels<T>::rms_norm_backward(std::int64_t rows, std::int64_t cols, const T* x,
                                      const T* weight, const float* scales, const T* y_gradient,
                                      T* x_gradient, float* weight_gradient) {
  vectorized([=] {
    for (std::int64_t row = 0, at = 0; row < rows; ++row, at += cols) {
      const float scale = scales[row];
      float along = 0;
#pragma omp simd reduction(+ : along)
      for (std::int64_t i = 0; i < cols; ++i) {
        const float term = get(y_gradient + at + i) * (get(x + at + i) * scale);
        weight_gradient[i] += term;
        along += term * get(weight + i);
      }
      const float radial = along * scale / static_cast<float>(cols);
#pragma omp simd
      for (std::int64_t i = 0; i < cols; ++i) {
        put(x_gradient + at + i,
            scale * (get(y_gradient + at + i) * get(weight + i) - get(x + at + i) * radial));
      }
    }
  });
}

template <typename T>
void RowKernels<T>::rotate(std::int64_t heads, std::int64_t half, const T* x, const float* cos,
                           const float* sin, float direction, T* y) {
  vectorized([=] {
    for (std::int64_t at = 0; at < heads * 2 * half; at += 2 * half) {
#pragma omp simd
      for (std::int64_t i = 0; i < half; ++i) {
        const float first = get(x + at + i);
        const float second = get(x + at + half + i);
        put(y + at + i, first * cos[i] - second * (direction * sin[i]));
        put(y + at + half + i, second * cos[i] + first * (direction * sin[i]));
      }
    }
  });
}

template <typename T>
void RowKernels<T>::swiglu(std::int64_t count, const T* gate, const T* up, T* y) {
  vectorized([=] {
#pragma omp simd
    for (std::int64_t i = 0; i < count; ++i)
      put(y + i, get(gate + i) * sigmoid(get(gate + i)) * get(up + i));
  });
}

template <typename T>
void RowKernels<T>::swiglu_backward(std::int64_t count, const T* gate, const T* up,
                                    const T* y_gradient, T* gate_gradient, T* up_gradient) {
  vectorized([=] {
#pragma omp simd
    for (std::int64_t i = 0; i < count; ++i) {
      const float g = get(gate + i);
      const float open = sigmoid(g);
      const float passed = get(y_gradient + i) * open;
      put(gate_gradient + i, passed * get(up + i) * (1 + g * (1 - open)));
      put(up_gradient + i, passed * g);
    }
  });
}

template struct RowKernels<float>;
template struct RowKernels<c10::BFloat16>;

}  // namespace muond::ops
