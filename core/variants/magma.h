#pragma once

#include "core/variants/variant.h"
#include "muond/settings.h"

// DeePMD-kit's Magma: a matrix whose gradient disagrees with its momentum takes smaller steps.
namespace muond {

[[nodiscard]] C10_HOST_DEVICE inline double magma_damping(float score) { return 0.1 + 0.9 * score; }

// Moves one matrix's score towards the agreement of its gradient G with its momentum M.
struct MagmaOp {
  static constexpr std::int64_t count = 1;  // NOLINT(readability-identifier-naming)
  static constexpr int kSums = 3;
  // The exact sums M.G, M.M and G.G, where G is not yet scaled.
  const std::int64_t* exact_sums;
  const GradientScale* scale;
  float* score;
  double* damping;
};

template <typename Loop>
C10_HOST_DEVICE void run(const MagmaOp op, Loop loop) {
  if (!op.scale->is_finite) return;
  loop([=](std::int64_t /*only*/) {
    const auto sum = [=](std::int64_t which) {
      return exact_sum::value(op.exact_sums + which * exact_sum::kWords);
    };
    const auto within = [](double x, double least, double most) {
      return fmin(fmax(x, least), most);
    };
    const auto sigmoid = [](double x) { return 1 / (1 + exp(-x)); };
    const double lengths = op.scale->factor * sqrt(sum(1)) * sqrt(sum(2));
    const double cosine = within(op.scale->factor * sum(0) / fmax(lengths, 1e-12), -1, 1);
    const double agreement =
        within((sigmoid(cosine / 2) - sigmoid(-0.5)) / (sigmoid(0.5) - sigmoid(-0.5)), 0, 1);
    *op.score = static_cast<float>(0.9 * *op.score + 0.1 * agreement);
    *op.damping = magma_damping(*op.score);
  });
}

class Magma final : public Variant {
 public:
  using Ops = std::tuple<MagmaOp>;
  static constexpr StateKind kScores{"magma_scores", "Magma scores", StateKind::Per::kMatrix, 0.5F};

  [[nodiscard]] static std::optional<Magma> from(const MuonSettings& muon) {
    return muon.magma ? std::optional(Magma()) : std::nullopt;
  }

  [[nodiscard]] std::vector<StateKind> state() const override { return {kScores}; }

  void before_newton_schulz(VariantStep& step) const override {
    const std::int64_t matrices = std::ssize(step.matrices);
    std::int64_t* sums = step.exact_sums(matrices * MagmaOp::kSums);
    const auto sum = [=](std::int64_t matrix, int which) {
      return sums + (matrix * MagmaOp::kSums + which) * exact_sum::kWords;
    };
    std::vector<RowDotOp> dots;
    for (const VariantStep::Piece& piece : step.pieces) {
      const Elements m = piece.momentum;
      const Elements g = piece.gradient;
      dots.push_back({piece.rows, piece.cols, m, g.data, sum(piece.matrix, 0), nullptr});
      dots.push_back({piece.rows, piece.cols, m, m.data, sum(piece.matrix, 1), nullptr});
      dots.push_back({piece.rows, piece.cols, g, g.data, sum(piece.matrix, 2), nullptr});
    }
    step.run(dots);
    step.sum_over_ranks(sums);

    auto* dampings = step.scratch<double>(matrices);
    std::vector<MagmaOp> ops;
    for (std::int64_t matrix = 0; matrix < matrices; ++matrix) {
      ops.push_back(
          {sum(matrix, 0), step.scale, step.matrix_state(kScores, matrix), dampings + matrix});
      step.matrices[matrix].step_factor = dampings + matrix;
    }
    step.run(ops);
  }

  [[nodiscard]] std::optional<double> damping(std::string_view kind, float score) const override {
    return kind == kScores.name ? std::optional(magma_damping(score)) : std::nullopt;
  }
};

}  // namespace muond
