#include "core/kernels/tiled_matmul.h"

#include <stdexcept>

#ifdef __x86_64__
#include <ATen/Parallel.h>

#include <array>
#include <cstring>

#include "core/kernels/panels.h"

namespace muond::tiled {
namespace {

// A tile of 8 x 48 sums fills 24 of the 32 registers.
constexpr int kTileRows = 8;
constexpr int kTileVectors = 3;
constexpr std::int64_t kStrip = kTileVectors * kLanes;

// A block of the right factor takes under half of the second-level cache, and stays there while
// the left factor's rows stream past it.
constexpr std::int64_t kBlockWords = 256;
constexpr std::int64_t kBlockCols = 384;
constexpr std::int64_t kBlockRows = 768;

// One tile's factors, over one block of the depth.
struct Factors {
  std::int64_t words;
  // The left factor's rows, and the words from one step along the depth to the next.
  std::array<const Word*, kTileRows> rows;
  std::int64_t step;
  // From each row to what the next tile will read.
  std::int64_t ahead;
  const Word* right;
  std::int64_t panel_stride;
};

// Where a tile's sums go.
struct Target {
  std::int64_t rows;
  std::int64_t cols;
  float alpha;
  Matrix addend;
  float beta;
  Matrix out;
};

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
MUOND_AVX512_BF16 __attribute__((flatten)) void multiply_tile(const Factors& from,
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

// Cuts `total` into as few blocks of at most `most` as it can, about equal, and returns their size.
std::int64_t even_size(std::int64_t total, std::int64_t most, std::int64_t multiple) {
  return blocks_of(blocks_of(total, blocks_of(total, most)), multiple) * multiple;
}

// One thread's way through blocks of the result.
class Blocks {
 public:
  Blocks(const Matmul& matmul, std::int64_t rows, std::int64_t cols)
      : p_(matmul),
        per_word_(matmul.left.is_bf16 ? 2 : 1),
        depth_(even_size(matmul.depth, kBlockWords * per_word_, kLanes * per_word_)),
        packs_left_(packs_left(matmul)),
        left_(packs_left_ ? rows : 0, depth_ / per_word_),
        right_(cols, depth_ / per_word_),
        partial_(matmul.out.is_bf16 && depth_ < matmul.depth ? rows * cols : 0) {}

  // Rows of whole words are read where they lie.
  static bool packs_left(const Matmul& p) {
    return p.left.col_stride != 1 ||
           (p.left.is_bf16 && (p.depth % 2 != 0 || p.left.row_stride % 2 != 0));
  }

  void multiply(std::int64_t top, std::int64_t rows, std::int64_t col, std::int64_t cols) {
    const Matrix out = p_.out.from(top, col);
    const Matrix partial = out.is_bf16 ? Matrix{partial_.get(), false, cols, 1} : out;
    const Matrix addend = p_.addend.data != nullptr ? p_.addend.from(top, col) : Matrix();
    for (std::int64_t k = 0; k < p_.depth; k += depth_) {
      const std::int64_t depth = std::min(depth_, p_.depth - k);
      if (packs_left_) left_.fill(p_.left.from(top, k), rows, depth);
      right_.fill(p_.right.from(col, k), cols, depth);
      multiply_tiles(p_.left.from(top, k), blocks_of(depth, per_word_),
                     p_.symmetric ? top - col : cols,
                     {rows, cols, p_.alpha, k == 0 ? addend : partial, k == 0 ? p_.beta : 1,
                      k + depth == p_.depth ? out : partial});
    }
  }

 private:
  // Row i needs the columns up to i + `diagonal`.
  void multiply_tiles(const Matrix& left, std::int64_t words, std::int64_t diagonal,
                      const Target& block) const {
    constexpr std::array kFp32{multiply_tile<false, 1>, multiply_tile<false, 2>,
                               multiply_tile<false, 3>};
    constexpr std::array kBf16{multiply_tile<true, 1>, multiply_tile<true, 2>,
                               multiply_tile<true, 3>};
    Factors from{words, {}, packs_left_ ? kLanes : 1, 0, nullptr, right_.stride()};
    from.ahead = packs_left_ ? left_.stride() : kTileRows * left.row_stride / per_word_;
    for (std::int64_t top = 0; top < block.rows; top += kTileRows) {
      for (std::int64_t i = 0; const Word*& start : from.rows) {
        const std::int64_t row = std::min(top + i++, block.rows - 1);
        start = packs_left_ ? left_.at_row(row) : static_cast<const Word*>(left.from(row, 0).data);
      }
      const std::int64_t end = std::min(block.cols, top + kTileRows + diagonal);
      for (std::int64_t col = 0; col < end; col += kStrip) {
        const std::int64_t cols = std::min(kStrip, end - col);
        from.right = right_.at_row(col);
        (left.is_bf16 ? kBf16 : kFp32)[(cols - 1) / kLanes](
            from, {block.rows - top, cols, block.alpha,
                   block.addend.data != nullptr ? block.addend.from(top, col) : Matrix(),
                   block.beta, block.out.from(top, col)});
      }
    }
  }

  const Matmul& p_;
  std::int64_t per_word_;
  // In elements. It depends on the matmul's depth alone, since it sets the order of the sums.
  std::int64_t depth_;
  bool packs_left_;
  Panels left_;
  Panels right_;
  // The FP32 sums of a BF16 result, between blocks of the depth.
  Buffer partial_;
};

MUOND_AVX512_BF16 void mirror_lower_triangle(const Matrix matrix, std::int64_t side) {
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

}  // namespace

bool is_the_fastest_here() {
  return __builtin_cpu_supports("avx512bf16") && !__builtin_cpu_supports("amx-bf16");
}

void multiply(const Matmul& matmul) {
  const std::int64_t cols = even_size(matmul.cols, kBlockCols, kStrip);
  const std::int64_t across = blocks_of(matmul.cols, cols);
  const std::int64_t share = blocks_of(matmul.rows, blocks_of(at::get_num_threads(), across));
  const std::int64_t most_rows = Blocks::packs_left(matmul) ? kBlockRows : 4 * kBlockRows;
  const std::int64_t rows = even_size(matmul.rows, std::min(share, most_rows), kLanes);
  at::parallel_for(
      0, blocks_of(matmul.rows, rows) * across, 1, [&](std::int64_t begin, std::int64_t end) {
        Blocks blocks(matmul, rows, cols);
        for (std::int64_t index = begin; index < end; ++index) {
          const std::int64_t col = index % across * cols;
          const std::int64_t bottom = std::min(matmul.rows, (index / across + 1) * rows);
          const std::int64_t top = std::max(index / across * rows, matmul.symmetric ? col : 0);
          if (top < bottom)
            blocks.multiply(top, bottom - top, col, std::min(cols, matmul.cols - col));
        }
      });
  if (matmul.symmetric) mirror_lower_triangle(matmul.out, matmul.rows);
}

}  // namespace muond::tiled

#else

bool muond::tiled::is_the_fastest_here() { return false; }
void muond::tiled::multiply(const Matmul&) { throw std::logic_error("this is no x86-64 build"); }

#endif
