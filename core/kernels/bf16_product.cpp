#include "core/kernels/bf16_product.h"

#include <stdexcept>

#ifdef __x86_64__
#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <immintrin.h>

#include <algorithm>
#include <array>

#define MUOND_AVX512_BF16 __attribute__((target("avx512f,avx512bw,avx512vl,avx512bf16")))

namespace muond::bf16 {
namespace {

// A tile of 8 x 48 sums fills 24 of the 32 registers.
constexpr std::int64_t kLanes = 16;
constexpr int kTileRows = 8;
constexpr int kTileVectors = 3;
constexpr std::int64_t kPrefetchPairs = 32;

// Transposes 16 x 16 words: each round swaps the blocks on either side of a diagonal.
MUOND_AVX512_BF16 inline void transpose(__m512i (&rows)[kLanes]) {
  const __m512i lanes = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
#pragma GCC unroll 4
  for (int block = 1; block < kLanes; block *= 2) {
    const __mmask16 is_right = _mm512_test_epi32_mask(lanes, _mm512_set1_epi32(block));
    const __m512i across = _mm512_xor_si512(lanes, _mm512_set1_epi32(block));
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if ((i & block) != 0) continue;
      const __m512i upper = rows[i];
      rows[i] = _mm512_mask_permutexvar_epi32(upper, is_right, across, rows[i + block]);
      rows[i + block] =
          _mm512_mask_permutexvar_epi32(rows[i + block], _knot_mask16(is_right), across, upper);
    }
  }
}

__mmask16 first_lanes(std::int64_t count) {
  return static_cast<__mmask16>((1U << std::clamp<std::int64_t>(count, 0, kLanes)) - 1);
}

// An operand in panels of 16 rows. A panel has one vector for each two steps along the depth, in
// which each lane holds its row's two elements, as the dot-product instruction takes them. Edges
// are zero.
class Panels {
 public:
  MUOND_AVX512_BF16 Panels(const Operand& from, std::int64_t rows, std::int64_t depth)
      : pairs_((depth + 1) / 2),
        memory_(c10::GetCPUAllocator()->allocate((rows + kLanes - 1) / kLanes * kLanes * pairs_ *
                                                 sizeof(std::uint32_t))) {
    // Not a structured binding, which clang cannot use in an OpenMP loop.
    const std::uint16_t* bits = from.bits;
    const std::int64_t row_stride = from.row_stride;
    const std::int64_t depth_stride = from.depth_stride;
    const auto pair_of = [](std::uint32_t first, std::uint32_t second) {
      return first | second << 16;
    };
    for (std::int64_t top = 0; top < rows; top += kLanes) {
      const std::int64_t height = std::min(kLanes, rows - top);
      std::uint32_t* to = at_row(top);
      std::int64_t k = 0;
      for (; height == kLanes && depth_stride == 1 && k + 2 * kLanes <= depth; k += 2 * kLanes) {
        __m512i block[kLanes];
        for (int i = 0; i < kLanes; ++i)
          block[i] = _mm512_loadu_si512(bits + (top + i) * row_stride + k);
        transpose(block);
        for (int i = 0; i < kLanes; ++i, to += kLanes) _mm512_store_si512(to, block[i]);
      }
      for (; k < depth; k += 2, to += kLanes) {
        const std::uint16_t* first = bits + top * row_stride + k * depth_stride;
        if (height == kLanes && k + 1 < depth && row_stride == 1) {
#pragma omp simd
          for (std::int64_t i = 0; i < kLanes; ++i)
            to[i] = pair_of(first[i], first[depth_stride + i]);
        } else {
          std::fill_n(to, kLanes, 0);
          for (std::int64_t i = 0; i < height; ++i) {
            to[i] = pair_of(first[i * row_stride],
                            k + 1 < depth ? first[i * row_stride + depth_stride] : 0);
          }
        }
      }
    }
  }

  [[nodiscard]] std::int64_t pairs() const { return pairs_; }
  [[nodiscard]] std::uint32_t* at_row(std::int64_t row) const {
    return static_cast<std::uint32_t*>(memory_.get()) + row / kLanes * kLanes * pairs_ +
           row % kLanes;
  }

 private:
  std::int64_t pairs_;
  c10::DataPtr memory_;
};

MUOND_AVX512_BF16 inline void store(const Product& p, std::int64_t row, std::int64_t col,
                                    __m512 sums) {
  const __mmask16 inside = first_lanes(p.cols - col);
  const std::int64_t at = row * p.cols + col;
  __m512 values = _mm512_mul_ps(sums, _mm512_set1_ps(p.alpha));
  if (p.addend != nullptr) {
    const __m512i wide =
        _mm512_maskz_cvtepu16_epi32(inside, _mm256_maskz_loadu_epi16(inside, p.addend + at));
    values = _mm512_fmadd_ps(_mm512_castsi512_ps(_mm512_maskz_slli_epi32(inside, wide, 16)),
                             _mm512_set1_ps(p.beta), values);
  }
  _mm256_mask_storeu_epi16(p.out + at, inside,
                           reinterpret_cast<__m256i>(_mm512_maskz_cvtneps_pbh(inside, values)));
}

// `p` is a copy, which the stores cannot alias.
template <int Vectors>
MUOND_AVX512_BF16 void multiply_tile(const Product p, const Panels& left, const Panels& right,
                                     std::int64_t top, std::int64_t first_col) {
  const std::int64_t panel = left.pairs() * kLanes;
  const std::uint32_t* a = left.at_row(top);
  const std::uint32_t* b = right.at_row(first_col);
  __m512 sums[kTileRows][Vectors] = {};
  for (std::int64_t k = 0; k < panel; k += kLanes) {
    __builtin_prefetch(a + k + kPrefetchPairs * kLanes);
    __m512bh columns[Vectors];
#pragma GCC unroll 3
    for (int v = 0; v < Vectors; ++v)
      columns[v] = reinterpret_cast<__m512bh>(_mm512_load_si512(b + v * panel + k));
#pragma GCC unroll 8
    for (int i = 0; i < kTileRows; ++i) {
      const auto pair = reinterpret_cast<__m512bh>(_mm512_set1_epi32(static_cast<int>(a[k + i])));
#pragma GCC unroll 3
      for (int v = 0; v < Vectors; ++v) sums[i][v] = _mm512_dpbf16_ps(sums[i][v], pair, columns[v]);
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kTileRows; ++i) {
#pragma GCC unroll 3
    for (int v = 0; v < Vectors; ++v) {
      if (top + i < p.rows) store(p, top + i, first_col + v * kLanes, sums[i][v]);
    }
  }
}

// One strip of columns stays in the second-level cache while the rows stream past it.
void multiply_panels(const Product& p, const Panels& left, const Panels& right) {
  constexpr std::int64_t kStrip = kTileVectors * kLanes;
  constexpr std::array kTiles{multiply_tile<1>, multiply_tile<2>, multiply_tile<3>};
  at::parallel_for(0, (p.cols + kStrip - 1) / kStrip, 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t col = begin * kStrip; col < end * kStrip; col += kStrip) {
      for (std::int64_t top = p.symmetric ? col : 0; top < p.rows; top += kTileRows) {
        const std::int64_t last =
            std::min({p.cols, col + kStrip, p.symmetric ? top + kTileRows : p.cols}) - 1;
        kTiles.at((last - col) / kLanes)(p, left, right, top, col);
      }
    }
  });
}

MUOND_AVX512_BF16 void mirror_lower_triangle(std::uint16_t* matrix, std::int64_t side) {
  for (std::int64_t top = 0; top < side; top += kLanes) {
    const std::int64_t height = std::min(kLanes, side - top);
    for (std::int64_t left = 0; left <= top; left += kLanes) {
      __m512i block[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        const __mmask16 inside = i < height ? first_lanes(side - left) : 0;
        block[i] = _mm512_maskz_cvtepu16_epi32(
            inside, _mm256_maskz_loadu_epi16(inside, matrix + (top + i) * side + left));
      }
      transpose(block);
      for (int i = 0; i < kLanes; ++i) {
        const __mmask16 above = _kandn_mask16(first_lanes(left + i + 1 - top), first_lanes(height));
        _mm256_mask_storeu_epi16(matrix + (left + i) * side + top, above,
                                 _mm512_maskz_cvtepi32_epi16(above, block[i]));
      }
    }
  }
}

}  // namespace

bool is_the_fastest_here() {
  return __builtin_cpu_supports("avx512bf16") && !__builtin_cpu_supports("amx-bf16");
}

void multiply(const Product& product) {
  const Panels left(product.left, product.rows, product.depth);
  if (product.right == product.left && product.cols == product.rows) {
    multiply_panels(product, left, left);
  } else {
    multiply_panels(product, left, Panels(product.right, product.cols, product.depth));
  }
  if (product.symmetric) mirror_lower_triangle(product.out, product.rows);
}

}  // namespace muond::bf16

#else

bool muond::bf16::is_the_fastest_here() { return false; }
void muond::bf16::multiply(const Product&) { throw std::logic_error("this is no x86-64 build"); }

#endif
