#include "core/optim/magma.h"

#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "core/kernels/staging.h"

namespace muond {
namespace {

float& score_of(const StepContext& context, const Matrix& matrix) {
  return context.state.shared[matrix.tensor].magma_scores[matrix.index_in_tensor];
}

}  // namespace

MagmaScores::MagmaScores(const StepContext& context) : context_(context) {
  std::vector<float> scores;
  scores.reserve(context.plan.matrices.size());
  for (const Matrix& matrix : context.plan.matrices) scores.push_back(score_of(context, matrix));
  scores_ = send_to(context.device, at::tensor(scores));
}

void MagmaScores::update(std::span<const int> matrices, std::span<const MuonPiece> pieces,
                         const GradientScale* scale) const {
  const at::Tensor sums = at::zeros({std::ssize(matrices), MagmaOp::kSums, exact_sum::kWords},
                                    scores_.options().dtype(at::kLong));
  const auto words = [&](int matrix, int sum) {
    const std::int64_t slot = std::ranges::lower_bound(matrices, matrix) - matrices.begin();
    return sums.data_ptr<std::int64_t>() + (slot * MagmaOp::kSums + sum) * exact_sum::kWords;
  };

  std::vector<RowDotOp> dots;
  for (const MuonPiece& rows : pieces) {
    const Piece& piece = context_.plan.pieces[rows.index];
    const std::int64_t cols = context_.plan.matrices[piece.matrix].cols;
    const Elements m = elements_of(context_.state.pieces[rows.index].momentum);
    const Elements g = elements_of(context_.gradients.gradient(rows.index));
    dots.push_back({piece.rows, cols, m, g.data, words(piece.matrix, 0), nullptr});
    dots.push_back({piece.rows, cols, m, m.data, words(piece.matrix, 1), nullptr});
    dots.push_back({piece.rows, cols, g, g.data, words(piece.matrix, 2), nullptr});
  }
  context_.kernels.run(dots);
  context_.comm.sum_in_place(sums);

  std::vector<MagmaOp> ops;
  for (const int matrix : matrices)
    ops.push_back({words(matrix, 0), scale, scores_.data_ptr<float>() + matrix});
  context_.kernels.run(ops);
}

void MagmaScores::fetch() { scores_ = fetch_later(scores_); }

void MagmaScores::store() const {
  for (const auto* score = scores_.const_data_ptr<float>();
       const Matrix& matrix : context_.plan.matrices)
    score_of(context_, matrix) = *score++;
}

}  // namespace muond
