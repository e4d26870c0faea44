#pragma once

#include <ATen/Parallel.h>

#include <algorithm>
#include <array>
#include <memory>
#include <new>

#include "core/kernels/tiled/matmul.h"

// How the tiled matmul walks its result, for any instruction set. It works in words of 32 bits: one
// FP32 element, or two BF16 ones that follow each other along the depth.
//
// An `Isa` gives the sizes of a tile and a block, its `Panels`, `tile_of(is_bf16, vectors)` and
// `mirror_lower_triangle`. A block of the right factor takes under half of the second-level cache,
// and stays there while the left factor's rows stream past it.
namespace muond::tiled {

using Word = std::uint32_t;
inline constexpr std::int64_t kBlockWords = 256;
inline constexpr std::int64_t kBlockRows = 768;

constexpr std::int64_t blocks_of(std::int64_t count, std::int64_t size) {
  return (count + size - 1) / size;
}

// Words that start on a cache line, and have no values yet.
class Buffer {
 public:
  explicit Buffer(std::int64_t words) : words_(new (kLine) Word[words]) {}

  [[nodiscard]] Word* get() const { return words_.get(); }

 private:
  static constexpr std::align_val_t kLine{64};
  struct Free {
    void operator()(Word* words) const { ::operator delete[](words, kLine); }
  };

  std::unique_ptr<Word, Free> words_;
};

// A block of a factor in panels of `Lanes` rows. A panel has one vector for each word along the
// depth, with a lane for each row. Edges are zero. Each instruction set adds `fill(from, rows,
// depth)`, where `from` is [rows, depth], with a stride of 1 along either.
template <std::int64_t Lanes>
class PanelMemory {
 public:
  static constexpr std::int64_t kLanes = Lanes;

  PanelMemory(std::int64_t most_rows, std::int64_t most_words)
      // A transposed block is written whole. The spare line spreads the panels over the cache's
      // sets.
      : stride_(blocks_of(most_words, kLanes) * kLanes * kLanes + kLineWords),
        memory_(blocks_of(most_rows, kLanes) * stride_) {}

  // In words, from one panel to the next.
  [[nodiscard]] std::int64_t stride() const { return stride_; }
  [[nodiscard]] Word* at_row(std::int64_t row) const {
    return memory_.get() + row / kLanes * stride_ + row % kLanes;
  }

 private:
  static constexpr std::int64_t kLineWords = 16;

  std::int64_t stride_;
  Buffer memory_;
};

// One tile's factors, over one block of the depth.
template <int TileRows>
struct Factors {
  std::int64_t words;
  // The left factor's rows, and the words from one step along the depth to the next.
  std::array<const Word*, TileRows> rows;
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

// Cuts `total` into as few blocks of at most `most` as it can, about equal, and returns their size.
inline std::int64_t even_size(std::int64_t total, std::int64_t most, std::int64_t multiple) {
  return blocks_of(blocks_of(total, blocks_of(total, most)), multiple) * multiple;
}

// One thread's way through blocks of the result.
template <typename Isa>
class Blocks {
 public:
  static constexpr std::int64_t kLanes = Isa::Panels::kLanes;
  static constexpr std::int64_t kTileRows = Isa::kTileRows;
  static constexpr std::int64_t kStrip = Isa::kTileVectors * kLanes;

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
    Factors<kTileRows> from{words, {}, packs_left_ ? kLanes : 1, 0, nullptr, right_.stride()};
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
        Isa::tile_of(left.is_bf16, blocks_of(cols, kLanes))(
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
  Isa::Panels left_;
  Isa::Panels right_;
  // The FP32 sums of a BF16 result, between blocks of the depth.
  Buffer partial_;
};

template <typename Isa>
void multiply_blocks(const Matmul& matmul) {
  const std::int64_t cols = even_size(matmul.cols, Isa::kBlockCols, Blocks<Isa>::kStrip);
  const std::int64_t across = blocks_of(matmul.cols, cols);
  const std::int64_t share = blocks_of(matmul.rows, blocks_of(at::get_num_threads(), across));
  const std::int64_t most_rows = Blocks<Isa>::packs_left(matmul) ? kBlockRows : 4 * kBlockRows;
  const std::int64_t rows = even_size(matmul.rows, std::min(share, most_rows), Blocks<Isa>::kLanes);
  at::parallel_for(
      0, blocks_of(matmul.rows, rows) * across, 1, [&](std::int64_t begin, std::int64_t end) {
        Blocks<Isa> blocks(matmul, rows, cols);
        for (std::int64_t index = begin; index < end; ++index) {
          const std::int64_t col = index % across * cols;
          const std::int64_t bottom = std::min(matmul.rows, (index / across + 1) * rows);
          const std::int64_t top = std::max(index / across * rows, matmul.symmetric ? col : 0);
          if (top < bottom)
            blocks.multiply(top, bottom - top, col, std::min(cols, matmul.cols - col));
        }
      });
  if (matmul.symmetric) Isa::mirror_lower_triangle(matmul.out, matmul.rows);
}

}  // namespace muond::tiled
