#ifdef __x86_64__

#include <immintrin.h>

#include <cstring>

#include "core/kernels/tiled/blocks.h"

#define MUOND_AVX2 __attribute__((target("avx2,fma")))

namespace muond::tiled::avx2 {
namespace {

constexpr std::int64_t kLanes = 8;
// A tile of 6 x 16 sums fills 12 of the 16 registers.
constexpr int kTileRows = 6;

float* floats(const Matrix& matrix) { return static_cast<float*>(matrix.data); }

MUOND_AVX2 inline __m256i first_lanes(std::int64_t count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(std::min(count, kLanes))),
                            _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

MUOND_AVX2 inline __m256 load(const float* from, std::int64_t count) {
  return count >= kLanes ? _mm256_loadu_ps(from) : _mm256_maskload_ps(from, first_lanes(count));
}

// AMD's masked stores take dozens of cycles, so a whole vector does without one.
MUOND_AVX2 inline void store(float* to, __m256 values, std::int64_t count) {
  count >= kLanes ? _mm256_storeu_ps(to, values)
                  : _mm256_maskstore_ps(to, first_lanes(count), values);
}

MUOND_AVX2 inline void transpose(__m256 (&rows)[kLanes]) {
  __m256 pairs[kLanes];
  __m256 quads[kLanes];
#pragma GCC unroll 4
  for (int i = 0; i < kLanes; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
  }
#pragma GCC unroll 4
  for (int i = 0; i < kLanes; i += 2) {
    const int first = i / 4 * 4 + i / 2 % 2;
    quads[i] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
    quads[i + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xee);
  }
#pragma GCC unroll 4
  for (int i = 0; i < kLanes / 2; ++i) {
    rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}

// Up to 8 x 8 elements, transposed, with zeros for the rest.
MUOND_AVX2 inline void load_transposed(const float* from, std::int64_t stride, std::int64_t rows,
                                       std::int64_t cols, __m256 (&block)[kLanes]) {
#pragma GCC unroll 8
  for (int i = 0; i < kLanes; ++i)
    block[i] = i < rows ? load(from + i * stride, cols) : _mm256_setzero_ps();
  transpose(block);
}

class Panels : public PanelMemory<kLanes> {
 public:
  using PanelMemory::PanelMemory;

  void fill(const Matrix& from, std::int64_t rows, std::int64_t depth) const {
    from.col_stride == 1 ? transpose_in(from, rows, depth) : copy_in(from, rows, depth);
  }

 private:
  [[nodiscard]] float* panel(std::int64_t row) const {
    return reinterpret_cast<float*>(at_row(row));
  }

  MUOND_AVX2 void transpose_in(const Matrix from, std::int64_t rows, std::int64_t depth) const {
    for (std::int64_t top = 0; top < rows; top += kLanes) {
      const float* source = floats(from) + top * from.row_stride;
      float* to = panel(top);
      for (std::int64_t k = 0; k < depth; k += kLanes, to += kLanes * kLanes) {
#pragma GCC unroll 4
        for (int i = 0; i < kLanes; i += 2)
          __builtin_prefetch(source + (kLanes + i + k / kLanes % 2) * from.row_stride + k, 0, 2);
        __m256 block[kLanes];
        load_transposed(source + k, from.row_stride, rows - top, depth - k, block);
#pragma GCC unroll 8
        for (int i = 0; i < kLanes; ++i) _mm256_store_ps(to + i * kLanes, block[i]);
      }
    }
  }

  MUOND_AVX2 void copy_in(const Matrix from, std::int64_t rows, std::int64_t depth) const {
    constexpr std::int64_t kAhead = 8;
    const std::int64_t stride = this->stride();
    float* const first = panel(0);
    for (std::int64_t k = 0; k < depth; ++k) {
      const float* source = floats(from) + k * from.col_stride;
      float* to = first + k * kLanes;
      for (std::int64_t row = 0; row < rows; row += kLanes, to += stride) {
        __builtin_prefetch(source + row + kAhead * from.col_stride, 0, 2);
        _mm256_store_ps(to, load(source + row, rows - row));
      }
    }
  }
};

// `to` is a copy, which the stores cannot alias.
template <int Vectors>
MUOND_AVX2 inline void finish(const Target to, const __m256 (&sums)[kTileRows][Vectors]) {
#pragma GCC unroll 6
  for (int i = 0; i < kTileRows; ++i) {
    if (i >= to.rows) return;
#pragma GCC unroll 2
    for (int v = 0; v < Vectors; ++v) {
      const std::int64_t count = v + 1 < Vectors ? kLanes : to.cols - v * kLanes;
      __m256 sum = _mm256_mul_ps(sums[i][v], _mm256_set1_ps(to.alpha));
      if (to.addend.data != nullptr) {
        const __m256 addend =
            load(floats(to.addend) + i * to.addend.row_stride + v * kLanes, count);
        sum = _mm256_fmadd_ps(addend, _mm256_set1_ps(to.beta), sum);
      }
      store(floats(to.out) + i * to.out.row_stride + v * kLanes, sum, count);
    }
  }
}

template <int Vectors>
MUOND_AVX2 __attribute__((flatten)) void multiply_tile(const Factors<kTileRows>& from,
                                                       const Target& to) {
#pragma GCC unroll 6
  for (int i = 0; i < kTileRows; ++i) {
    __builtin_prefetch(floats(to.out) + i * to.out.row_stride + kLanes);
    if (to.addend.data != nullptr)
      __builtin_prefetch(floats(to.addend) + i * to.addend.row_stride + kLanes);
  }
  __m256 sums[kTileRows][Vectors] = {};
  const auto* right = reinterpret_cast<const float*>(from.right);
  const std::array rows = from.rows;
  const std::int64_t step = from.step;
  const std::int64_t panel_stride = from.panel_stride;
#pragma GCC unroll 4
  for (std::int64_t at = 0, end = from.words * step; at != end; at += step, right += kLanes) {
    __m256 columns[Vectors];
#pragma GCC unroll 2
    for (int v = 0; v < Vectors; ++v) columns[v] = _mm256_load_ps(right + v * panel_stride);
#pragma GCC unroll 6
    for (int i = 0; i < kTileRows; ++i) {
      float word = 0;
      std::memcpy(&word, rows[i] + at, sizeof word);
      const __m256 left = _mm256_set1_ps(word);
#pragma GCC unroll 2
      for (int v = 0; v < Vectors; ++v) sums[i][v] = _mm256_fmadd_ps(left, columns[v], sums[i][v]);
    }
  }
  finish(to, sums);
}

struct Isa {
  using Panels = avx2::Panels;
  static constexpr int kTileRows = avx2::kTileRows;
  static constexpr int kTileVectors = 2;
  static constexpr std::int64_t kBlockCols = 256;

  static auto tile_of(bool /*is_bf16*/, std::int64_t vectors) {
    return vectors == 1 ? multiply_tile<1> : multiply_tile<2>;
  }

  MUOND_AVX2 static void mirror_lower_triangle(const Matrix matrix, std::int64_t side) {
    const std::int64_t stride = matrix.row_stride;
    float* const all = floats(matrix);
    for (std::int64_t top = 0; top < side; top += kLanes) {
      const std::int64_t height = std::min(kLanes, side - top);
      for (std::int64_t left = 0; left < top; left += kLanes) {
        __m256 block[kLanes];
        load_transposed(all + top * stride + left, stride, height, kLanes, block);
#pragma GCC unroll 8
        for (int i = 0; i < kLanes; ++i) store(all + (left + i) * stride + top, block[i], height);
      }
      for (std::int64_t row = top; row < top + height; ++row) {
        for (std::int64_t col = top; col < row; ++col)
          all[col * stride + row] = all[row * stride + col];
      }
    }
  }
};

}  // namespace

void multiply(const Matmul& matmul) { multiply_blocks<Isa>(matmul); }

}  // namespace muond::tiled::avx2

#endif
