#pragma once

#include "core/variants/variant.h"
#include "muond/settings.h"

// Hyperball: a step of `lr` times the matrix's norm, and then back onto the sphere of that norm.
namespace muond {

// Stores an update with its factors, in the masters' type.
struct WidenOp {
  static constexpr bool kIsByElement = true;
  std::int64_t count;
  Elements update;
  Factors factors;
  float* wide;
};

template <typename Loop>
C10_HOST_DEVICE void run(const WidenOp op, Loop loop) {
  with_factors(loop, op.update, op.factors, [=](std::int64_t i, float own) { op.wide[i] = own; });
}

// The norm after the step follows from three sums, so the step and the way back are one pass.
struct HyperballOp {
  static constexpr std::int64_t count = 1;  // NOLINT(readability-identifier-naming)
  static constexpr int kSums = 3;
  // The exact sums W.W, W.D and D.D, of the weights W and the update D.
  const std::int64_t* exact_sums;
  double step_size;
  float retained;
  // An earlier variant's; or null.
  const double* damping;
  // On the step size, and on `retained`.
  double* factors;
  std::int64_t* refusal;
  const GradientScale* scale;
};

template <typename Loop>
C10_HOST_DEVICE void run(const HyperballOp op, Loop loop) {
  if (!op.scale->is_finite) return;
  loop([=](std::int64_t /*only*/) {
    constexpr double kEps = 1e-8;
    const auto sum = [=](std::int64_t which) {
      return exact_sum::value(op.exact_sums + which * exact_sum::kWords);
    };
    const double radius = fabs(double{op.retained}) * sqrt(sum(0));
    const double reach =
        (op.damping != nullptr ? *op.damping : 1) * radius / fmax(sqrt(sum(2)), kEps);
    const double length = op.step_size * reach;
    const double square =
        radius * radius - 2 * length * op.retained * sum(1) + length * length * sum(2);
    const double back = radius / fmax(sqrt(fmax(square, 0.0)), kEps);
    op.factors[0] = reach * back;
    op.factors[1] = back;
    *op.refusal = sum(0) == 0 ? 1 : 0;
  });
}

class Hyperball final : public Variant {
 public:
  using Ops = std::tuple<WidenOp, HyperballOp>;

  [[nodiscard]] static std::optional<Hyperball> from(const MuonSettings& muon) {
    return muon.hyperball ? std::optional(Hyperball()) : std::nullopt;
  }

  [[nodiscard]] std::string_view refusal() const override {
    return "has a matrix of zeros, which muon.hyperball would keep so; start it at other values, "
           "or "
           "send it to adamw";
  }

  void after_newton_schulz(VariantStep& step) const override {
    constexpr std::int64_t kWords = exact_sum::kWords;
    widen_updates(step);
    const auto words_of = [](const VariantStep::Matrix&) { return HyperballOp::kSums * kWords; };
    const auto sums = step.sums_by_matrix(words_of, [&](const std::vector<std::int64_t*>& own) {
      std::vector<RowDotOp> dots;
      for (const VariantStep::Piece& piece : step.pieces) {
        const Elements w = piece.master;
        const Elements d = piece.update;
        dots.push_back({piece.rows, piece.cols, w, w.data, own[piece.matrix], nullptr});
        dots.push_back({piece.rows, piece.cols, w, d.data, own[piece.matrix] + kWords, nullptr});
        dots.push_back(
            {piece.rows, piece.cols, d, d.data, own[piece.matrix] + 2 * kWords, nullptr});
      }
      step.run(dots);
    });

    auto* factors = step.scratch<double>(2 * std::ssize(sums));
    std::vector<HyperballOp> ops;
    for (std::int64_t index = 0; index < std::ssize(sums); ++index, factors += 2) {
      VariantStep::Matrix& matrix = step.matrices[index];
      if (!matrix.is_here) continue;
      ops.push_back({sums[index], matrix.step_size, matrix.retained, matrix.step_factor, factors,
                     step.refusal_of(index), step.scale});
      matrix.step_factor = factors;
      matrix.retained_factor = factors + 1;
    }
    step.run(ops);
  }

 private:
  static void widen_updates(VariantStep& step) {
    std::vector<WidenOp> ops;
    for (VariantStep::Piece& piece : step.pieces) {
      if (piece.update.type == c10::ScalarType::Float && piece.factors.data == nullptr) continue;
      auto* wide = step.scratch<float>(piece.rows * piece.cols);
      ops.push_back({piece.rows * piece.cols, std::exchange(piece.update, {wide}),
                     std::exchange(piece.factors, {}), wide});
    }
    step.run(ops);
  }
};

}  // namespace muond
