#pragma once

#include <algorithm>
#include <cmath>

#include "core/variants/variant.h"
#include "muond/settings.h"

// Dion2: only the lines with the largest sums of absolute momentum go to Newton-Schulz. With
// NorMuon it is Dion3, whose lines are always rows. The sums are exact, and a tie goes to the
// earlier line, so the choice is that of one process on any layout.
namespace muond {

// A sum of floats has only these digits of an exact sum, so a line keeps no others.
inline constexpr int kLineFirstDigit = 4;
inline constexpr int kLineDigits = 10;

// Adds a piece's absolute values to their lines' sums.
struct LineSumOp {
  std::int64_t count;
  LineTiles tiles;
  const float* values;
  std::int64_t lines;
  std::int64_t* sums;
};

template <typename Loop>
C10_HOST_DEVICE void run(const LineSumOp op, Loop loop) {
  constexpr int kLanes = LineTiles::kLanes;
  const auto add = [=](std::int64_t line, double term) {
    exact_sum::add(term, [=](int word, std::int64_t amount) {
      if (word >= kLineFirstDigit && word < kLineFirstDigit + kLineDigits)
        exact_sum::add_atomically(op.sums + line * kLineDigits + word - kLineFirstDigit, amount);
    });
  };
  loop([=](std::int64_t index) {
    double sums[kLanes] = {};
    float least[kLanes];
    for (float& own : least) own = INFINITY;
    const LineTiles::Tile tile = op.tiles.visit(index, [&](int lane, std::int64_t at) {
      const float term = fabsf(op.values[at]);
      const float unless_zero = term > 0 ? term : INFINITY;
      sums[lane] += term;
      least[lane] = unless_zero < least[lane] ? unless_zero : least[lane];
    });
    for (int lane = 1; op.tiles.are_rows && lane < kLanes; ++lane) {
      sums[0] += sums[lane];
      least[0] = fminf(least[0], least[lane]);
    }
    for (int own = 0; own < (op.tiles.are_rows ? 1 : tile.lanes); ++own) {
      // Every term is a multiple of 2^-24 of the least one, rounded down to a power of two. So
      // within this ratio a double has lost nothing, which holds for nearly every tile.
      if (sums[own] < 0x1p28 * least[own]) {
        add(tile.line + own, sums[own]);
        continue;
      }
      op.tiles.visit(index, [&](int lane, std::int64_t at) {
        if (op.tiles.are_rows || lane == own) add(tile.line + own, fabsf(op.values[at]));
      });
    }
  });
}

struct LineScoreOp {
  std::int64_t count;
  const std::int64_t* sums;
  // The bits of each sum's nearest double. None is negative, so they have the sums' order.
  std::int64_t* scores;
};

template <typename Loop>
C10_HOST_DEVICE void run(const LineScoreOp op, Loop loop) {
  loop([=](std::int64_t line) {
    std::int64_t words[exact_sum::kWords] = {};
    for (int digit = 0; digit < kLineDigits; ++digit)
      words[kLineFirstDigit + digit] = op.sums[line * kLineDigits + digit];
    const double score = exact_sum::value(words);
    memcpy(op.scores + line, &score, sizeof score);
  });
}

// Writes a matrix's LineChoice.
struct ChooseLinesOp {
  static constexpr std::int64_t count = 1;  // NOLINT(readability-identifier-naming)
  Lines lines;
  const std::int64_t* scores;
  int* before;
  int* chosen;
};

template <typename Loop>
C10_HOST_DEVICE void run(const ChooseLinesOp op, Loop loop) {
  loop([=](std::int64_t /*only*/) {
    const auto at_least = [=](std::int64_t bound) {
      std::int64_t found = 0;
      for (std::int64_t line = 0; line < op.lines.total; ++line) found += op.scores[line] >= bound;
      return found;
    };
    // Bit by bit, the largest score that enough lines reach.
    std::int64_t weakest = 0;
    for (std::int64_t bit = std::int64_t{1} << 62; bit > 0; bit >>= 1) {
      const std::int64_t found = at_least(weakest | bit);
      if (found >= op.lines.chosen) weakest |= bit;
      if (found == op.lines.chosen) break;
    }
    std::int64_t ties_left = op.lines.chosen - at_least(weakest + 1);
    int taken = 0;
    for (int line = 0; line < op.lines.total; ++line) {
      op.before[line] = taken;
      if (op.scores[line] > weakest || (op.scores[line] == weakest && ties_left-- > 0))
        op.chosen[taken++] = line;
    }
    op.before[op.lines.total] = taken;
  });
}

class Dion2 final : public Variant {
 public:
  using Ops = std::tuple<LineSumOp, LineScoreOp, ChooseLinesOp>;

  Dion2(double fraction, bool takes_rows) : fraction_(fraction), takes_rows_(takes_rows) {}

  [[nodiscard]] static std::optional<Dion2> from(const MuonSettings& muon) {
    if (muon.fraction == 1) return std::nullopt;
    return Dion2(muon.fraction, muon.normuon_beta2.has_value());
  }

  [[nodiscard]] std::optional<Lines> chooses(std::int64_t rows, std::int64_t cols) const override {
    return lines_of(rows, cols);
  }

  void before_newton_schulz(VariantStep& step) const override {
    const auto words_of = [&](const VariantStep::Matrix& matrix) {
      const bool is_summed = matrix.is_split || matrix.is_here;
      return is_summed ? lines_of(matrix.rows, matrix.cols).total * kLineDigits : 0;
    };
    const auto sums = step.sums_by_matrix(words_of, [&](const std::vector<std::int64_t*>& own) {
      std::vector<LineSumOp> ops;
      for (const VariantStep::Piece& piece : step.pieces) {
        const Lines lines = lines_of(step.matrices[piece.matrix].rows, piece.cols);
        const LineTiles tiles{lines.are_rows, piece.first_row, piece.rows, piece.cols};
        ops.push_back({tiles.count(), tiles, static_cast<const float*>(piece.momentum.data),
                       lines.total, own[piece.matrix]});
      }
      step.run(ops);
    });

    std::int64_t all_lines = 0;
    for (const VariantStep::Matrix& matrix : step.matrices)
      all_lines += matrix.needs_choice ? lines_of(matrix.rows, matrix.cols).total + 1 : 0;
    auto* scores = step.scratch<std::int64_t>(all_lines);
    auto* places = step.scratch<int>(2 * all_lines);
    std::vector<LineScoreOp> scorings;
    std::vector<ChooseLinesOp> choices;
    for (std::size_t index = 0; index < sums.size(); ++index) {
      VariantStep::Matrix& matrix = step.matrices[index];
      if (!matrix.needs_choice) continue;
      const Lines lines = lines_of(matrix.rows, matrix.cols);
      int* const chosen = places + lines.total + 1;
      scorings.push_back({lines.total, sums[index], scores});
      choices.push_back({lines, scores, places, chosen});
      matrix.choice = {places, chosen};
      scores += lines.total;
      places = chosen + lines.chosen;
    }
    step.run(scorings);
    step.run(choices);
  }

 private:
  [[nodiscard]] Lines lines_of(std::int64_t rows, std::int64_t cols) const {
    const bool are_rows = takes_rows_ || rows <= cols;
    const std::int64_t total = are_rows ? rows : cols;
    const auto chosen =
        static_cast<std::int64_t>(std::ceil(fraction_ * static_cast<double>(total)));
    return {are_rows, total, std::max<std::int64_t>(1, chosen)};
  }

  double fraction_;
  bool takes_rows_;
};

}  // namespace muond
