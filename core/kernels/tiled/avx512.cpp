#ifdef __x86_64__

#include <cstring>

#include "core/kernels/tiled/avx512_panels.h"

namespace muond::tiled::avx512 {
namespace {

// A tile of 8 x 48 sums fills 24 of the 32 registers.
constexpr int kTileRows = 8;

template <bool IsBf16, int Vectors>
MUOND_AVX512_BF16 inline void add_addend(const Target& to, __m512 (&sums)[kTileRows][Vectors]) {
  const __mmask16 last = first_lanes(to.cols - (Vectors - 1) * kLanes);
  constexpr std::int64_t kBytes = IsBf16 ? 2 : 4;
#pragma GCC unroll 8
  for (int i = 0; i < kTileRows; ++i) {
    const char* row = static_cast<const char*>(to.addend.data) +
                      std::min<std::int64_t>(i, to.rows - 1) * to.addend.row_stride * kBytes;
#pragma GCC unroll 3
    for (int v = 0; v < Vectors; ++v) {
      const __mmask16 inside = v + 1 < Vectors ? 0xffff : last;
      __m512i bits = load_lanes(row + v * kLanes * kBytes, IsBf16, inside);
      if (IsBf16) bits = _mm512_maskz_slli_epi32(inside, bits, 16);
      sums[i][v] = _mm512_fmadd_ps(_mm512_castsi512_ps(bits), _mm512_set1_ps(to.beta), sums[i][v]);
    }
  }
}

// `to` is a copy, which the stores cannot alias.
template <bool IsBf16, int Vectors>
MUOND_AVX512_BF16 inline void store(const Target to, const __m512 (&sums)[kTileRows][Vectors]) {
  const __mmask16 last = first_lanes(to.cols - (Vectors - 1) * kLanes);
#pragma GCC unroll 8
  for (int i = 0; i < kTileRows; ++i) {
    if (i >= to.rows) return;
#pragma GCC unroll 3
    for (int v = 0; v < Vectors; ++v) {
      const __mmask16 inside = v + 1 < Vectors ? 0xffff : last;
      const std::int64_t at = i * to.out.row_stride + v * kLanes;
      if constexpr (IsBf16) {
        _mm256_mask_storeu_epi16(
            static_cast<std::uint16_t*>(to.out.data) + at, inside,
            reinterpret_cast<__m256i>(_mm512_maskz_cvtneps_pbh(inside, sums[i][v])));
      } else {
        _mm512_mask_storeu_ps(static_cast<float*>(to.out.data) + at, inside, sums[i][v]);
      }
    }
  }
}

inline void prefetch_row(const Matrix& matrix, std::int64_t row) {
  const auto* start = static_cast<const char*>(matrix.from(row, 0).data);
  __builtin_prefetch(start);
  __builtin_prefetch(start + 64);
  if (!matrix.is_bf16) __builtin_prefetch(start + 128);
}

template <bool IsBf16, int Vectors>
MUOND_AVX512_BF16 __attribute__((flatten)) void multiply_tile(const Factors<kTileRows>& from,
                                                              const Target& to) {
  __m512 sums[kTileRows][Vectors] = {};
  const Word* right = from.right;
  // Memory is asked for a little at a time, so that no request waits for a free buffer.
  for (std::int64_t first = 0, at = 0; first < from.words; first += kLanes) {
    if (const std::int64_t row = first / kLanes; row < kTileRows) {
      prefetch_row(to.out, row);
      if (to.addend.data != nullptr) prefetch_row(to.addend, row);
    }
#pragma GCC unroll 8
    for (int i = 0; i < kTileRows; ++i)
      __builtin_prefetch(from.rows[i] + at + from.ahead + (from.step - 1) * 2 * i, 0, 2);
    const std::int64_t end = at + std::min(kLanes, from.words - first) * from.step;
    for (; at != end; at += from.step, right += kLanes) {
      __m512 columns[Vectors];
#pragma GCC unroll 3
      for (int v = 0; v < Vectors; ++v) columns[v] = _mm512_load_ps(right + v * from.panel_stride);
#pragma GCC unroll 8
      for (int i = 0; i < kTileRows; ++i) {
        float word = 0;
        std::memcpy(&word, from.rows[i] + at, sizeof word);
        const __m512 left = _mm512_set1_ps(word);
#pragma GCC unroll 3
        for (int v = 0; v < Vectors; ++v) {
          sums[i][v] = IsBf16 ? _mm512_dpbf16_ps(sums[i][v], reinterpret_cast<__m512bh>(left),
                                                 reinterpret_cast<__m512bh>(columns[v]))
                              : _mm512_fmadd_ps(left, columns[v], sums[i][v]);
        }
      }
    }
  }
  if (to.alpha != 1) {
#pragma GCC unroll 8
    for (auto& row : sums) {
#pragma GCC unroll 3
      for (__m512& sum : row) sum = _mm512_mul_ps(sum, _mm512_set1_ps(to.alpha));
    }
  }
  if (to.addend.data != nullptr)
    to.addend.is_bf16 ? add_addend<true>(to, sums) : add_addend<false>(to, sums);
  to.out.is_bf16 ? store<true>(to, sums) : store<false>(to, sums);
}

MUOND_AVX512_BF16 void mirror(const Matrix matrix, std::int64_t side) {
  for (std::int64_t top = 0; top < side; top += kLanes) {
    const std::int64_t height = std::min(kLanes, side - top);
    for (std::int64_t left = 0; left <= top; left += kLanes) {
      const __mmask16 inside = first_lanes(side - left);
      __m512i block[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        block[i] =
            load_lanes(matrix.from(top + i, left).data, matrix.is_bf16, i < height ? inside : 0);
      transpose(block);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        const __mmask16 above = left < top ? first_lanes(height)
                                           : _kandn_mask16(first_lanes(i + 1), first_lanes(height));
        void* to = matrix.from(left + i, top).data;
        matrix.is_bf16
            ? _mm256_mask_storeu_epi16(to, above, _mm512_maskz_cvtepi32_epi16(above, block[i]))
            : _mm512_mask_storeu_epi32(to, above, block[i]);
      }
    }
  }
}

struct Isa {
  using Panels = avx512::Panels;
  static constexpr int kTileRows = avx512::kTileRows;
  static constexpr int kTileVectors = 3;
  static constexpr std::int64_t kBlockCols = 384;

  static auto tile_of(bool is_bf16, std::int64_t vectors) {
    constexpr std::array kFp32{multiply_tile<false, 1>, multiply_tile<false, 2>,
                               multiply_tile<false, 3>};
    constexpr std::array kBf16{multiply_tile<true, 1>, multiply_tile<true, 2>,
                               multiply_tile<true, 3>};
    return (is_bf16 ? kBf16 : kFp32)[vectors - 1];
  }
  static void mirror_lower_triangle(const Matrix& matrix, std::int64_t side) {
    mirror(matrix, side);
  }
};

}  // namespace

void multiply(const Matmul& matmul) { multiply_blocks<Isa>(matmul); }

}  // namespace muond::tiled::avx512

#endif
