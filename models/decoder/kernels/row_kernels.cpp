#include "models/decoder/kernels/row_kernels.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <cmath>

#include "core/base/parts.h"
#include "core/kernels/vectorized.h"
#include "models/decoder/kernels/decoder_gpu.h"

namespace muond::ops {
namespace {

struct Lanes {
  template <typename Body>
  void each(std::int64_t rows, std::int64_t cols, Body body) const {
    for (std::int64_t row = 0; row < rows; ++row) {
#pragma omp simd
      for (std::int64_t i = 0; i < cols; ++i) body(OneElement(), row, i);
    }
  }

  template <typename Term>
  [[nodiscard]] float largest(std::int64_t count, Term term) const {
    const OneElement one;
    float found = -INFINITY;
#pragma omp simd reduction(max : found)
    for (std::int64_t i = 0; i < count; ++i) found = term(one, i) > found ? term(one, i) : found;
    return found;
  }

  // Summing in blocks keeps the error from growing with the count.
  template <typename Term>
  [[nodiscard]] double sum(std::int64_t count, Term term) const {
    constexpr std::int64_t kBlock = 1024;
    double total = 0;
    for (std::int64_t first = 0; first < count; first += kBlock) {
      const std::int64_t end = std::min(count, first + kBlock);
      float part = 0;
#pragma omp simd reduction(+ : part)
      for (std::int64_t i = first; i < end; ++i) part += term(OneElement(), i);
      total += part;
    }
    return total;
  }
};

template <typename Loop>
MUOND_VECTORIZED void vectorized(const Loop loop) {
  loop();
}

}  // namespace

const DecoderGpu& decoder_gpu() {
  static const DecoderGpu* const part = reinterpret_cast<const DecoderGpu* (*)()>(
      load_part("decoder_cuda", "build muond again with `./dev build --cuda`"))();
  return *part;
}

void run_rows(const RowOp& op, c10::Device device) {
  if (device.is_cuda()) return decoder_gpu().run(op);
  constexpr std::int64_t kFewestRowsForAThread = 16;
  std::visit(
      [](const auto& chosen) {
        at::parallel_for(0, chosen.rows, kFewestRowsForAThread,
                         [&](std::int64_t begin, std::int64_t end) {
                           vectorized([=] {
                             for (std::int64_t row = begin; row < end; ++row)
                               run_row(chosen, row, Lanes());
                           });
                         });
      },
      op);
}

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

template struct RowKernels<float>;
template struct RowKernels<c10::BFloat16>;

}  // namespace muond::ops
