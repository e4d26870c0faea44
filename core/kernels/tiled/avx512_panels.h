#pragma once

#include <immintrin.h>

#include "core/kernels/tiled/blocks.h"

#define MUOND_AVX512_BF16 __attribute__((target("avx512f,avx512bw,avx512vl,avx512dq,avx512bf16")))

// Moves factors into the layout of the AVX-512 tiles.
namespace muond::tiled::avx512 {

inline constexpr std::int64_t kLanes = 16;

inline __mmask16 first_lanes(std::int64_t count) {
  return static_cast<__mmask16>((1U << std::clamp<std::int64_t>(count, 0, kLanes)) - 1);
}

// Up to 16 elements, each in the low bits of its lane.
MUOND_AVX512_BF16 inline __m512i load_lanes(const void* from, bool is_bf16, __mmask16 inside) {
  return is_bf16 ? _mm512_maskz_cvtepu16_epi32(inside, _mm256_maskz_loadu_epi16(inside, from))
                 : _mm512_maskz_loadu_epi32(inside, from);
}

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

class Panels : public PanelMemory<kLanes> {
 public:
  using PanelMemory::PanelMemory;

  MUOND_AVX512_BF16 void fill(const Matrix& from, std::int64_t rows, std::int64_t depth) {
    if (from.col_stride == 1) {
      transpose_in(from, rows, depth);
    } else {
      from.is_bf16 ? copy_in<true>(from, rows, depth) : copy_in<false>(from, rows, depth);
    }
  }

 private:
  MUOND_AVX512_BF16 void transpose_in(const Matrix from, std::int64_t rows,
                                      std::int64_t depth) const {
    const std::int64_t halves_each = from.is_bf16 ? 1 : 2;
    const std::int64_t halves = depth * halves_each;
    const std::int64_t stride = from.row_stride * halves_each;
    for (std::int64_t top = 0; top < rows; top += kLanes) {
      const auto* source = static_cast<const std::uint16_t*>(from.data) + top * stride;
      Word* to = at_row(top);
      for (std::int64_t k = 0; k < halves; k += 2 * kLanes, to += kLanes * kLanes) {
        const __mmask32 inside = halves - k >= 2 * kLanes ? ~0U : (1U << (halves - k)) - 1;
        __m512i block[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          __builtin_prefetch(source + (kLanes + i) * stride + k, 0, 2);
          block[i] = _mm512_maskz_loadu_epi16(top + i < rows ? inside : 0, source + i * stride + k);
        }
        transpose(block);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) _mm512_store_si512(to + i * kLanes, block[i]);
      }
    }
  }

  template <bool IsBf16>
  MUOND_AVX512_BF16 void copy_in(const Matrix from, std::int64_t rows, std::int64_t depth) const {
    constexpr std::int64_t kBytes = IsBf16 ? 2 : 4;
    constexpr std::int64_t kAhead = 8;
    const std::int64_t step = from.col_stride * kBytes;
    const std::int64_t stride = this->stride();
    Word* first = at_row(0);
    for (std::int64_t k = 0; k < depth; k += IsBf16 ? 2 : 1, first += kLanes) {
      const char* source = static_cast<const char*>(from.data) + k * step;
      Word* to = first;
      for (std::int64_t left = rows; left > 0;
           left -= kLanes, source += kLanes * kBytes, to += stride) {
        const __mmask16 inside = left >= kLanes ? 0xffff : first_lanes(left);
        __builtin_prefetch(source + kAhead * step, 0, 2);
        __m512i words = load_lanes(source, IsBf16, inside);
        if (IsBf16 && k + 1 < depth) {
          __builtin_prefetch(source + (kAhead + 1) * step, 0, 2);
          words = _mm512_or_si512(
              words, _mm512_maskz_slli_epi32(inside, load_lanes(source + step, true, inside), 16));
        }
        _mm512_store_si512(to, words);
      }
    }
  }
};

}  // namespace muond::tiled::avx512
