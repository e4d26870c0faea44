#include "core/optim/normuon.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <numeric>

namespace muond {

std::vector<at::Tensor> normuon_scales(const StepContext& context, double beta2,
                                       std::span<const int> matrices,
                                       std::span<const MuonPiece> pieces,
                                       const GradientScale* scale) {
  // So many neurons share one thread's atomic additions to their matrix's sums.
  constexpr std::int64_t kNeuronsInAGroup = 32;
  std::vector<std::int64_t> counts;
  for (const MuonPiece& rows : pieces)
    counts.push_back(context.state.pieces[rows.index].neuron_variance.numel());
  const at::TensorOptions place = at::device(context.device);
  const at::Tensor squares =
      at::empty({std::reduce(counts.begin(), counts.end())}, place.dtype(at::kDouble));
  const at::Tensor scales = at::empty(squares.sizes(), place.dtype(at::kFloat));
  const at::Tensor sums =
      at::zeros({std::ssize(matrices), 2, exact_sum::kWords}, place.dtype(at::kLong));

  std::vector<RowDotOp> dots;
  std::vector<NeuronScaleOp> scalings;
  std::vector<KeepNormOp> keepings;
  for (std::int64_t i = 0, first = 0; i < std::ssize(pieces); first += counts[i++]) {
    const Piece& piece = context.plan.pieces[pieces[i].index];
    const Parameter& parameter = context.parameters[piece.tensor];
    const std::int64_t slot = std::ranges::lower_bound(matrices, piece.matrix) - matrices.begin();
    std::int64_t* matrix_sums = sums.data_ptr<std::int64_t>() + slot * 2 * exact_sum::kWords;
    // As in Dion, a flattened tensor keeps the norms of its last two stored dimensions.
    const std::int64_t group =
        parameter.flattened ? parameter.spec.shape.end()[-2] : kNeuronsInAGroup;
    const std::int64_t groups = (counts[i] + group - 1) / group;
    double* piece_squares = squares.data_ptr<double>() + first;
    const Neurons neurons{counts[i], group, piece_squares, scales.data_ptr<float>() + first};
    const Elements update = elements_of(pieces[i].update);
    dots.push_back(
        {counts[i], neuron_size(parameter), update, update.data, nullptr, piece_squares});
    scalings.push_back({groups, neurons, static_cast<double>(neuron_size(parameter)), beta2,
                        context.state.pieces[pieces[i].index].neuron_variance.data_ptr<float>(),
                        matrix_sums, scale});
    keepings.push_back({groups, neurons, parameter.flattened ? nullptr : matrix_sums, scale});
  }
  context.kernels.run(dots);
  context.kernels.run(scalings);
  context.comm.sum_in_place(sums);
  context.kernels.run(keepings);
  return counts.empty() ? std::vector<at::Tensor>() : scales.split_with_sizes(counts);
}

}  // namespace muond
