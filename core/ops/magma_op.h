#pragma once

#include "core/ops/gradient_scale.h"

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
  });
}

}  // namespace muond
