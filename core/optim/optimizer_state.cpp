#include "core/optim/optimizer_state.h"

#include <ATen/ops/zeros.h>

namespace muond {

std::vector<StateRows> OptimizerState::rows(const ShardPlan& plan) const {
  std::vector<StateRows> all;
  for (std::size_t index = 0; index < pieces.size(); ++index) {
    const auto add = [&](std::string_view kind, const at::Tensor& values) {
      if (values.defined())
        all.push_back({kind, plan.pieces[index].tensor, plan.pieces[index].first_row, values});
    };
    add(kMasterKind, pieces[index].master);
    add(kMomentumKind, pieces[index].momentum);
    add(kVarianceKind, pieces[index].variance);
    add(kNeuronVarianceKind, pieces[index].neuron_variance);
    add(kAverageKind, pieces[index].average);
  }
  return all;
}

OptimizerState allocate_state(const OptimizerSettings& settings,
                              const std::vector<Parameter>& parameters, const ShardPlan& plan,
                              int rank, at::TensorOptions place) {
  constexpr float kFirstMagmaScore = 0.5F;
  OptimizerState state;
  for (const Parameter& parameter : parameters) {
    SharedState& shared = state.shared.emplace_back();
    if (settings.muon.magma)
      shared.magma_scores.assign(parameter.matrix_rows.size(), kFirstMagmaScore);
  }
  for (const Piece& piece : plan.pieces) {
    PieceState& own = state.pieces.emplace_back();
    if (piece.rank != rank) continue;
    const Parameter& parameter = parameters[piece.tensor];
    const auto zeros = [&] {
      return at::zeros({piece.rows, parameter.cols}, place.dtype(at::kFloat));
    };
    if (parameter.route == Route::kFrozen) continue;
    own.master = zeros();
    own.momentum = zeros();
    if (plan.tensors[piece.tensor].is_averaged) own.average = zeros();
    if (parameter.route != Route::kMuon) {
      own.variance = zeros();
    } else if (settings.muon.normuon_beta2) {
      own.neuron_variance =
          at::zeros({piece.rows, parameter.cols / neuron_size(parameter)}, place.dtype(at::kFloat));
    }
  }
  return state;
}

ByRank state_bytes(const OptimizerSettings& settings, const std::vector<Parameter>& parameters,
                   const ShardPlan& plan) {
  return plan.by_rank([&](const Piece& piece) {
    const bool has_neurons = piece.matrix >= 0 && settings.muon.normuon_beta2;
    const std::int64_t elements = plan.trained_elements(piece);
    return kFloatBytes * (elements * plan.tensors[piece.tensor].state_floats +
                          (has_neurons ? elements / neuron_size(parameters[piece.tensor]) : 0));
  });
}

}  // namespace muond
