#pragma once

#include <cstdint>

// A matmul of FP32 or BF16 matrices for x86-64. Unlike the libraries' matmuls, it can stop at
// the diagonal, and add BF16 factors straight into an FP32 sum.
namespace muond::tiled {

// Element (i, j) is at `data[i * row_stride + j * col_stride]`.
struct Matrix {
  void* data = nullptr;
  bool is_bf16 = false;
  std::int64_t row_stride = 0;
  std::int64_t col_stride = 0;

  // The part from this element on.
  [[nodiscard]] Matrix from(std::int64_t row, std::int64_t col) const {
    return {static_cast<char*>(data) + (row * row_stride + col * col_stride) * (is_bf16 ? 2 : 4),
            is_bf16, row_stride, col_stride};
  }
};

// out = alpha * left right' + beta * addend, summed in FP32 and rounded once. The bits do not
// depend on the strides or the number of threads.
struct Matmul {
  std::int64_t rows;
  std::int64_t cols;
  // At least 1.
  std::int64_t depth;
  // [rows, depth] and [cols, depth], of one type.
  Matrix left;
  Matrix right;
  float alpha;
  // Both have a column stride of 1. `addend` may have no data, or be `out` itself.
  Matrix addend;
  float beta;
  Matrix out;
  // Computes the lower triangle, and mirrors it.
  bool symmetric;
};

// It needs AVX-512 BF16.
namespace avx512 {
void multiply(const Matmul& matmul);
}
// It takes only FP32.
namespace avx2 {
void multiply(const Matmul& matmul);
}

}  // namespace muond::tiled
