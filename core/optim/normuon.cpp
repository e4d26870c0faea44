#include "core/optim/normuon.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/kernels/exact_sum.h"

namespace muond {
namespace {

constexpr double kEps = 1e-8;

// The factor that gives the rescaled update the norm of the original, from both squared norms.
double norm_keeper(double before, double after) {
  return std::sqrt(before) / std::max(std::sqrt(after), kEps);
}

// Each neuron's sum of squares, piece after piece, on the CPU.
at::Tensor neuron_squares(const StepContext& context, std::span<const MuonPiece> pieces,
                          const std::vector<std::int64_t>& counts) {
  const at::Tensor squares = at::empty({std::reduce(counts.begin(), counts.end())},
                                       at::device(context.device).dtype(at::kDouble));
  std::vector<RowDotOp> ops;
  auto* next = squares.data_ptr<double>();
  for (std::size_t i = 0; i < pieces.size(); next += counts[i++]) {
    const at::Tensor& update = pieces[i].update;
    ops.push_back({counts[i], update.numel() / counts[i], elements_of(update), update.data_ptr(),
                   nullptr, next});
  }
  context.kernels.run(ops);
  return squares.cpu();
}

}  // namespace

std::vector<at::Tensor> normuon_scales(const StepContext& context, double beta2,
                                       std::span<const int> matrices,
                                       std::span<const MuonPiece> pieces) {
  std::vector<std::int64_t> counts;
  for (const MuonPiece& own : pieces)
    counts.push_back(context.state.pieces[own.index].neuron_variance.numel());
  const at::Tensor all_squares = neuron_squares(context, pieces, counts);
  const at::Tensor all_scales = at::empty({all_squares.numel()}, at::kFloat);

  // Per matrix, the squared norm before and after.
  const at::Tensor sums = at::zeros({std::ssize(matrices), 2, exact_sum::kWords}, at::kLong);
  const auto words = [&](const at::Tensor& table, const Piece& piece, int sum) {
    const std::int64_t slot = std::ranges::lower_bound(matrices, piece.matrix) - matrices.begin();
    return table.data_ptr<std::int64_t>() + (slot * 2 + sum) * exact_sum::kWords;
  };
  const auto for_each_piece = [&](auto use) {
    for (std::int64_t i = 0, first = 0; i < std::ssize(pieces); first += counts[i++]) {
      use(pieces[i].index, std::span(all_squares.const_data_ptr<double>() + first, counts[i]),
          std::span(all_scales.data_ptr<float>() + first, counts[i]));
    }
  };

  for_each_piece([&](int index, std::span<const double> squares, std::span<float> scales) {
    const Piece& piece = context.plan.pieces[index];
    const auto size = static_cast<double>(neuron_size(context.parameters[piece.tensor]));
    auto* variance = context.state.pieces[index].neuron_variance.data_ptr<float>();
    std::int64_t* before = words(sums, piece, 0);
    std::int64_t* after = words(sums, piece, 1);
    for (std::size_t n = 0; n < squares.size(); ++n) {
      variance[n] =
          static_cast<float>(variance[n] + (1 - beta2) * (squares[n] / size - variance[n]));
      scales[n] = static_cast<float>(1 / (std::sqrt(static_cast<double>(variance[n])) + kEps));
      exact_sum::add_to(before, squares[n]);
      exact_sum::add_to(after, squares[n] * scales[n] * scales[n]);
    }
  });

  const at::Tensor totals = context.comm.sum(sums);
  for_each_piece([&](int index, std::span<const double> squares, std::span<float> scales) {
    const Piece& piece = context.plan.pieces[index];
    const Parameter& parameter = context.parameters[piece.tensor];
    if (!parameter.flattened) {
      const double keeper = norm_keeper(exact_sum::value(words(totals, piece, 0)),
                                        exact_sum::value(words(totals, piece, 1)));
      for (float& scale : scales) scale = static_cast<float>(scale * keeper);
      return;
    }
    // As in Dion, the norm kept is that of the last two stored dimensions, which lie within a row.
    const auto group = static_cast<std::size_t>(parameter.spec.shape.end()[-2]);
    for (std::size_t first = 0; first < scales.size(); first += group) {
      double before = 0;
      double after = 0;
      for (std::size_t n = first; n < first + group; ++n) {
        before += squares[n];
        after += squares[n] * scales[n] * scales[n];
      }
      const double keeper = norm_keeper(before, after);
      for (float& scale : scales.subspan(first, group)) scale = static_cast<float>(scale * keeper);
    }
  });
  return counts.empty() ? std::vector<at::Tensor>()
                        : all_scales.to(context.device).split_with_sizes(counts);
}

}  // namespace muond
