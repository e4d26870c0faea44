#pragma once

#include <cstdint>

// A BF16 product for AVX-512 that can stop at the diagonal, which no library's does.
namespace muond::bf16 {

// Element (i, k) is at `bits[i * row_stride + k * depth_stride]`.
struct Operand {
  const std::uint16_t* bits = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t depth_stride = 0;

  bool operator==(const Operand&) const = default;
};

// out = alpha * left right' + beta * addend, summed in FP32 and rounded once. `out` and `addend`,
// which may be null, are contiguous [rows, cols].
struct Product {
  std::int64_t rows;
  std::int64_t cols;
  std::int64_t depth;
  Operand left;
  Operand right;
  float alpha;
  const std::uint16_t* addend;
  float beta;
  std::uint16_t* out;
  // Computes the lower triangle, and mirrors it.
  bool symmetric;
};

// Whether to use `multiply`. It is false on a CPU with AMX too, where LibTorch's own product is
// faster.
[[nodiscard]] bool is_the_fastest_here();

void multiply(const Product& product);

}  // namespace muond::bf16
