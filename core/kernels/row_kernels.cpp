#include "core/kernels/row_kernels.h"

#include <algorithm>
#include <cmath>

#include "core/kernels/scalar_maths.h"
#include "core/kernels/vectorized.h"

namespace muond::ops {
namespace {

inline float sigmoid(float x) {
  constexpr float kLimit = 80;
  const float from_below = x < -kLimit ? kLimit : -x;
  return 1 / (1 + exp_in_range(from_below < -kLimit ? -kLimit : from_below));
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

template <typename T>
float RowKernels<T>::cross_entropy(std::int64_t count, T* logits, std::int64_t target,
                                   bool to_gradient) {
  // Summing in blocks keeps the error from growing with the vocabulary.
  constexpr std::int64_t kBlock = 1024;
  float loss = 0;
  vectorized([=, &loss] {
    float largest = -INFINITY;
#pragma omp simd reduction(max : largest)
    for (std::int64_t i = 0; i < count; ++i)
      largest = get(logits + i) > largest ? get(logits + i) : largest;
    double total = 0;
    for (std::int64_t first = 0; first < count; first += kBlock) {
      const std::int64_t end = std::min(count, first + kBlock);
      float part = 0;
#pragma omp simd reduction(+ : part)
      for (std::int64_t i = first; i < end; ++i) part += softmax_weight(get(logits + i) - largest);
      total += part;
    }
    const float wanted = get(logits + target) - largest;
    loss = static_cast<float>(std::log(total) - wanted);
    if (!to_gradient) return;
    const auto share = static_cast<float>(1 / total);
#pragma omp simd
    for (std::int64_t i = 0; i < count; ++i)
      put(logits + i, softmax_weight(get(logits + i) - largest) * share);
    put(logits + target, softmax_weight(wanted) * share - 1);
  });
  return loss;
}

template struct RowKernels<float>;
template struct RowKernels<c10::BFloat16>;

}  // namespace muond::ops
