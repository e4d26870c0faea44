#pragma once

#include <cuda_runtime.h>

#include "models/decoder/kernels/scalar_maths.h"

// Eight neighbours in place of one element. A GPU reaches its memory's speed only with loads of 16
// bytes a thread.
namespace muond::ops {

struct Eight {
  static constexpr int kCount = 8;

  // `element(i)` gives each.
  template <typename Element>
  [[nodiscard]] __device__ static Eight of(Element element) {
    Eight x;
#pragma unroll
    for (int i = 0; i < kCount; ++i) x.at[i] = element(i);
    return x;
  }

  float at[kCount];
};

__device__ inline float element_of(float x, int /*i*/) { return x; }
__device__ inline float element_of(const Eight& x, int i) { return x.at[i]; }

template <typename A, typename B>
concept HasEight = std::is_same_v<A, Eight> || std::is_same_v<B, Eight>;

template <typename A, HasEight<A> B>
__device__ Eight operator+(const A& a, const B& b) {
  return Eight::of([&](int i) { return element_of(a, i) + element_of(b, i); });
}
template <typename A, HasEight<A> B>
__device__ Eight operator-(const A& a, const B& b) {
  return Eight::of([&](int i) { return element_of(a, i) - element_of(b, i); });
}
template <typename A, HasEight<A> B>
__device__ Eight operator*(const A& a, const B& b) {
  return Eight::of([&](int i) { return element_of(a, i) * element_of(b, i); });
}
__device__ inline Eight sigmoid(const Eight& x) {
  return Eight::of([&](int i) { return sigmoid(x.at[i]); });
}
__device__ inline Eight softmax_weight(const Eight& x) {
  return Eight::of([&](int i) { return softmax_weight(x.at[i]); });
}

// In memory they start at a multiple of 16 bytes.
template <typename T>
inline constexpr int kVectorsOfEight = Eight::kCount * sizeof(T) / sizeof(uint4);

template <typename T>
__device__ void put(T* place, const Eight& x) {
  T elements[Eight::kCount];
#pragma unroll
  for (int i = 0; i < Eight::kCount; ++i) put(elements + i, x.at[i]);
  uint4 vectors[kVectorsOfEight<T>];
  memcpy(vectors, elements, sizeof vectors);
#pragma unroll
  for (int i = 0; i < kVectorsOfEight<T>; ++i) reinterpret_cast<uint4*>(place)[i] = vectors[i];
}

// The counterpart of OneElement.
struct EightElements {
  static constexpr int kCount = Eight::kCount;

  template <typename T>
  [[nodiscard]] __device__ Eight get(const T* place) const {
    uint4 vectors[kVectorsOfEight<T>];
#pragma unroll
    for (int i = 0; i < kVectorsOfEight<T>; ++i)
      vectors[i] = reinterpret_cast<const uint4*>(place)[i];
    T elements[Eight::kCount];
    memcpy(static_cast<void*>(elements), vectors, sizeof vectors);
    return Eight::of([&](int i) { return ops::get(elements + i); });
  }
  [[nodiscard]] __device__ Eight all(float value) const {
    return Eight::of([=](int) { return value; });
  }
  [[nodiscard]] __device__ Eight one_at(std::int64_t first, std::int32_t wanted) const {
    return Eight::of([=](int i) { return OneElement().one_at(first + i, wanted); });
  }
};

}  // namespace muond::ops
