#include "core/optim/magma.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>

#include "core/kernels/exact_sum.h"

namespace muond {
namespace {

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// Maps a cosine to [0, 1].
double agreement(double cosine) {
  return std::clamp((sigmoid(cosine / 2) - sigmoid(-0.5)) / (sigmoid(0.5) - sigmoid(-0.5)), 0.0,
                    1.0);
}

}  // namespace

void update_magma_scores(const StepContext& context, std::span<const int> matrices,
                         std::span<const MuonPiece> pieces, double gradient_factor) {
  constexpr int kSums = 3;  // M.G, M.M and G.G
  const at::Tensor sums = at::zeros({std::ssize(matrices), kSums, exact_sum::kWords},
                                    at::device(context.device).dtype(at::kLong));
  const auto words = [](const at::Tensor& table, std::int64_t slot, int sum) {
    return table.data_ptr<std::int64_t>() + (slot * kSums + sum) * exact_sum::kWords;
  };

  std::vector<RowDotOp> ops;
  for (const MuonPiece& own : pieces) {
    const Piece& piece = context.plan.pieces[own.index];
    const std::int64_t slot = std::ranges::lower_bound(matrices, piece.matrix) - matrices.begin();
    const std::int64_t cols = context.plan.matrices[piece.matrix].cols;
    const Elements m = elements_of(context.state.pieces[own.index].momentum);
    const Elements g = elements_of(context.gradients.gradient(own.index));
    ops.push_back({piece.rows, cols, m, g.data, words(sums, slot, 0), nullptr});
    ops.push_back({piece.rows, cols, m, m.data, words(sums, slot, 1), nullptr});
    ops.push_back({piece.rows, cols, g, g.data, words(sums, slot, 2), nullptr});
  }
  context.kernels.run(ops);

  const at::Tensor totals = context.comm.sum(sums);
  for (std::int64_t slot = 0; slot < std::ssize(matrices); ++slot) {
    const auto total = [&](int sum) { return exact_sum::value(words(totals, slot, sum)); };
    const double lengths = gradient_factor * std::sqrt(total(1)) * std::sqrt(total(2));
    const double cosine =
        std::clamp(gradient_factor * total(0) / std::max(lengths, 1e-12), -1.0, 1.0);
    const Matrix& matrix = context.plan.matrices[matrices[slot]];
    float& score = context.state.shared[matrix.tensor].magma_scores[matrix.index_in_tensor];
    score = static_cast<float>(0.9 * score + 0.1 * agreement(cosine));
  }
}

}  // namespace muond
