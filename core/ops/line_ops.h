#pragma once

#include "core/ops/element_ops.h"

// The ops on a matrix's lines, which are its rows or else its columns.
namespace muond {

// The lines that go to Newton-Schulz.
struct Lines {
  bool are_rows = true;
  std::int64_t total = 0;
  std::int64_t chosen = 0;
};

// A choice of lines, on the device.
struct LineChoice {
  // For each line, and then for the end: how many chosen ones come before it.
  const int* before = nullptr;
  // The chosen ones, in order.
  const int* lines = nullptr;
};

// Copies the chosen lines of a piece of a matrix to where they lie side by side, or back.
struct ChosenLinesOp {
  // The most elements that the piece's chosen lines may have.
  std::int64_t count;
  Lines lines;
  LineChoice choice;
  std::int64_t first_row;
  std::int64_t rows;
  std::int64_t cols;
  // On the way there, FP32.
  Elements piece;
  // With `is_whole_matrix`, it has room for the chosen rows of the other pieces too.
  Elements chosen;
  bool is_whole_matrix;
  bool goes_back;
  // On the way there, the piece's chosen lines are multiplied by this, once they are copied.
  float keep;
  const GradientScale* scale;
};

template <typename Loop>
C10_HOST_DEVICE void run(const ChosenLinesOp op, Loop loop) {
  // Calls `move(place in the piece, place in chosen)`.
  const auto each = [=](auto move) {
    if (!op.lines.are_rows) {
      const std::int64_t start = op.is_whole_matrix ? op.first_row * op.lines.chosen : 0;
      return by_rows(loop, op.lines.chosen,
                     [=](std::int64_t i, std::int64_t row, std::int64_t slot) {
                       move(row * op.cols + op.choice.lines[slot], start + i);
                     });
    }
    const std::int64_t first = op.choice.before[op.first_row];
    const std::int64_t start = op.is_whole_matrix ? first * op.cols : 0;
    const std::int64_t own = op.choice.before[op.first_row + op.rows] - first;
    by_rows(loop, op.cols, [=](std::int64_t i, std::int64_t slot, std::int64_t col) {
      if (slot < own)
        move((op.choice.lines[first + slot] - op.first_row) * op.cols + col, start + i);
    });
  };
  const float keep = op.scale->is_finite ? op.keep : 1.0F;
  with_pointer(op.chosen, [=](auto* chosen) {
    if (op.goes_back) {
      auto* piece = static_cast<decltype(chosen)>(op.piece.data);
      return each([=](std::int64_t at, std::int64_t from) { piece[at] = chosen[from]; });
    }
    auto* piece = static_cast<float*>(op.piece.data);
    each([=](std::int64_t at, std::int64_t to) {
      chosen[to] = piece[at];
      piece[at] *= keep;
    });
  });
}

// Cuts a piece into tiles for sums along its lines. A tile has kLanes sums, which a CPU keeps in
// vectors: of neighbouring columns, or of interleaved parts of one row.
struct LineTiles {
  static constexpr int kLanes = 32;
  static constexpr std::int64_t kMostSteps = 128;

  struct Tile {
    // The first lane's, among the whole matrix's.
    std::int64_t line;
    std::int64_t lanes;
  };

  [[nodiscard]] C10_HOST_DEVICE std::int64_t across() const {
    const std::int64_t width = are_rows ? kLanes * kMostSteps : kLanes;
    return (cols + width - 1) / width;
  }
  [[nodiscard]] std::int64_t count() const {
    return across() * (are_rows ? rows : (rows + kMostSteps - 1) / kMostSteps);
  }

  // Calls `add(lane, place in the piece)` for each of a tile's terms.
  template <typename Add>
  C10_HOST_DEVICE Tile visit(std::int64_t index, Add add) const {
    const auto least = [](std::int64_t a, std::int64_t b) { return a < b ? a : b; };
    const std::int64_t top = index / across() * (are_rows ? 1 : kMostSteps);
    const std::int64_t left = index % across() * (are_rows ? kLanes * kMostSteps : kLanes);
    const std::int64_t width = least(cols - left, are_rows ? kLanes * kMostSteps : kLanes);
    const std::int64_t steps =
        are_rows ? (width + kLanes - 1) / kLanes : least(rows - top, kMostSteps);
    for (std::int64_t step = 0; step < steps; ++step) {
      const std::int64_t start = top * cols + left + step * (are_rows ? kLanes : cols);
      const std::int64_t lanes = are_rows ? width - step * kLanes : width;
      if (lanes >= kLanes) {
        for (int lane = 0; lane < kLanes; ++lane) add(lane, start + lane);
      } else {
        for (int lane = 0; lane < lanes; ++lane) add(lane, start + lane);
      }
    }
    return {are_rows ? first_row + top : left, least(width, kLanes)};
  }

  bool are_rows;
  // Of the piece, within its matrix.
  std::int64_t first_row;
  std::int64_t rows;
  std::int64_t cols;
};

}  // namespace muond
