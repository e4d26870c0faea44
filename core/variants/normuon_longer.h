#pragma once

#include <algorithm>

#include "core/variants/variant.h"
#include "muond/settings.h"

// NorMuon along each matrix's longer side, as in NVIDIA's AdaptiveMuon.
namespace muond {

// An orthogonalized update's elements are below 2, so their squares are added in this fixed point,
// in any order.
inline constexpr double kSquareUnit = 0x1p-40;

// Adds a piece's squares to their lines' sums.
struct LineSquaresOp {
  std::int64_t count;
  LineTiles tiles;
  Elements update;
  std::int64_t lines;
  std::int64_t* sums;
};

template <typename Loop>
C10_HOST_DEVICE void run(const LineSquaresOp op, Loop loop) {
  // Adding this and taking it away rounds to the unit. A tile's sum stays below twice as much.
  constexpr double kRounds = 0x1p52 * kSquareUnit;
  constexpr double kLargest = 2 * kRounds / LineTiles::kMostSteps;
  with_pointer(op.update, [=](const auto* update) {
    loop([=](std::int64_t index) {
      double sums[LineTiles::kLanes] = {};
      const LineTiles::Tile tile = op.tiles.visit(index, [&](int lane, std::int64_t at) {
        const double value = static_cast<float>(update[at]);
        const double square = value * value < kLargest ? value * value : kLargest;
        sums[lane] += (square + kRounds) - kRounds;
      });
      std::int64_t units = 0;
      for (int lane = 0; lane < tile.lanes; ++lane) {
        units += static_cast<std::int64_t>(sums[lane] / kSquareUnit);
        if (op.tiles.are_rows && lane + 1 < tile.lanes) continue;
        exact_sum::add_atomically(op.sums + tile.line + (op.tiles.are_rows ? 0 : lane), units);
        units = 0;
      }
    });
  });
}

// Copies the mean squares that lie with a piece's rows to their places among the matrix's, or back.
// There they are bits, so that a sum over the ranks hands all of them to all.
struct LineVarianceOp {
  std::int64_t count;
  std::int64_t per_row;
  std::int64_t width;
  float* state;
  std::int64_t* bits;
  bool goes_back;
};

template <typename Loop>
C10_HOST_DEVICE void run(const LineVarianceOp op, Loop loop) {
  loop([=](std::int64_t line) {
    float* own = op.state + line / op.per_row * op.width + line % op.per_row;
    op.goes_back ? memcpy(own, op.bits + line, sizeof *own)
                 : memcpy(op.bits + line, own, sizeof *own);
  });
}

// Updates a matrix's mean squares, and gives each line the factor that evens it out and keeps the
// update's norm.
struct LineScaleOp {
  static constexpr std::int64_t count = 1;  // NOLINT(readability-identifier-naming)
  std::int64_t lines;
  double line_length;
  double beta2;
  // Each line's sum of squares, and then the bits of each one's mean square.
  std::int64_t* sums;
  float* scales;
  const GradientScale* scale;
};

template <typename Loop>
C10_HOST_DEVICE void run(const LineScaleOp op, Loop loop) {
  if (!op.scale->is_finite) return;
  loop([=](std::int64_t /*only*/) {
    constexpr double kEps = 1e-8;
    double before = 0;
    double after = 0;
    for (std::int64_t line = 0; line < op.lines; ++line) {
      const double square = static_cast<double>(op.sums[line]) * kSquareUnit;
      float variance = 0;
      memcpy(&variance, op.sums + op.lines + line, sizeof variance);
      variance =
          static_cast<float>(variance + (1 - op.beta2) * (square / op.line_length - variance));
      memcpy(op.sums + op.lines + line, &variance, sizeof variance);
      const float scale = op.scales[line] =
          static_cast<float>(1 / sqrt(fmax(double{variance}, kEps)));
      before += square;
      after += square * scale * scale;
    }
    const double factor = sqrt(before) / fmax(sqrt(after), kEps);
    for (std::int64_t line = 0; line < op.lines; ++line)
      op.scales[line] = static_cast<float>(op.scales[line] * factor);
  });
}

class NorMuonLonger final : public Variant {
 public:
  using Ops = std::tuple<LineSquaresOp, LineVarianceOp, LineScaleOp>;
  static constexpr StateKind kVariance{"line_variance", "NorMuon lines",
                                       StateKind::Per::kLongerSide};

  explicit NorMuonLonger(double beta2) : beta2_(beta2) {}

  [[nodiscard]] static std::optional<NorMuonLonger> from(const MuonSettings& muon) {
    if (!muon.normuon_beta2 || muon.normuon_side != NormuonSide::kLonger) return std::nullopt;
    return NorMuonLonger(*muon.normuon_beta2);
  }

  [[nodiscard]] std::vector<StateKind> state() const override { return {kVariance}; }

  void after_newton_schulz(VariantStep& step) const override {
    std::vector<LineVarianceOp> copies;
    const auto words_of = [](const VariantStep::Matrix& matrix) {
      return matrix.is_split || matrix.is_here ? 2 * lines_of(matrix) : 0;
    };
    const auto sums = step.sums_by_matrix(words_of, [&](const std::vector<std::int64_t*>& own) {
      std::vector<LineSquaresOp> squares;
      for (const VariantStep::Piece& piece : step.pieces) {
        const VariantStep::Matrix& matrix = step.matrices[piece.matrix];
        const std::int64_t lines = lines_of(matrix);
        const LineTiles tiles{lines == matrix.rows, piece.first_row, piece.rows, piece.cols};
        squares.push_back({tiles.count(), tiles, piece.update, lines, own[piece.matrix]});
        const std::int64_t per_row = lines_per_row(matrix.rows, matrix.cols);
        const std::int64_t first = piece.first_row * per_row;
        if (first >= lines) continue;
        copies.push_back({std::min(piece.rows * per_row, lines - first), per_row,
                          step.state_width(kVariance, piece), step.piece_state(kVariance, piece),
                          own[piece.matrix] + lines + first, /*goes_back=*/false});
      }
      step.run(squares);
      step.run(copies);
    });

    std::vector<LineScaleOp> scalings;
    std::vector<const float*> scales(sums.size());
    for (std::size_t index = 0; index < sums.size(); ++index) {
      const VariantStep::Matrix& matrix = step.matrices[index];
      if (!matrix.is_here) continue;
      scalings.push_back({lines_of(matrix), static_cast<double>(std::min(matrix.rows, matrix.cols)),
                          beta2_, sums[index], step.scratch<float>(lines_of(matrix)), step.scale});
      scales[index] = scalings.back().scales;
    }
    step.run(scalings);
    for (LineVarianceOp& copy : copies) copy.goes_back = true;
    step.run(copies);
    for (VariantStep::Piece& piece : step.pieces) {
      const bool is_wide = step.matrices[piece.matrix].rows < piece.cols;
      piece.factors = {scales[piece.matrix] + (is_wide ? 0 : piece.first_row), piece.cols, is_wide};
    }
  }

 private:
  static std::int64_t lines_of(const VariantStep::Matrix& matrix) {
    return std::max(matrix.rows, matrix.cols);
  }

  double beta2_;
};

}  // namespace muond
