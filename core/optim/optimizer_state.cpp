#include "core/optim/optimizer_state.h"

#include <ATen/ops/full.h>

namespace muond {

using Per = StateKind::Per;

std::vector<StateKind> state_kinds(const OptimizerSettings& settings, Route route,
                                   bool is_averaged) {
  if (route == Route::kFrozen) return {kMaster};
  std::vector<StateKind> kinds{kMaster, kMomentum};
  if (route == Route::kMuon) {
    for (const auto& variant : AllVariants::chosen_by(settings.muon))
      std::ranges::copy(variant->state(), std::back_inserter(kinds));
  } else {
    kinds.push_back(kVariance);
  }
  if (is_averaged) kinds.push_back(kAverage);
  return kinds;
}

std::vector<StateRows> OptimizerState::rows(const ShardPlan& plan) const {
  std::vector<StateRows> all;
  for (std::size_t index = 0; const Piece& piece : plan.pieces) {
    for (const auto& [kind, values] : pieces[index++].by_kind) {
      if (values.defined()) all.push_back({kind, piece.tensor, piece.first_row, values});
    }
  }
  return all;
}

OptimizerState allocate_state(const OptimizerSettings& settings,
                              const std::vector<Parameter>& parameters, const ShardPlan& plan,
                              int rank, at::TensorOptions place) {
  OptimizerState state;
  for (const Parameter& parameter : parameters) {
    SharedState& shared = state.shared.emplace_back();
    for (const StateKind& kind : state_kinds(settings, parameter.route)) {
      if (kind.per == Per::kMatrix && !parameter.matrix_rows.empty())
        shared.per_matrix[std::string(kind.name)].assign(parameter.matrix_rows.size(), kind.start);
    }
  }
  for (const Piece& piece : plan.pieces) {
    PieceState& tensors = state.pieces.emplace_back();
    const Parameter& parameter = parameters[piece.tensor];
    if (piece.rank != rank || parameter.route == Route::kFrozen) continue;
    for (const StateKind& kind :
         state_kinds(settings, parameter.route, plan.tensors[piece.tensor].is_averaged)) {
      if (kind.per == Per::kMatrix) continue;
      const std::int64_t cols =
          parameter.cols / (kind.per == Per::kNeuron ? parameter.neuron_size : 1);
      tensors[kind] = at::full({piece.rows, cols}, kind.start, place.dtype(at::kFloat));
    }
  }
  return state;
}

ByRank state_bytes(const OptimizerSettings& settings, const std::vector<Parameter>& parameters,
                   const ShardPlan& plan) {
  const std::int64_t neuron_kinds =
      std::ranges::count(state_kinds(settings, Route::kMuon), Per::kNeuron, &StateKind::per);
  return plan.by_rank([&](const Piece& piece) {
    const std::int64_t elements = plan.trained_elements(piece);
    const std::int64_t neurons =
        piece.matrix >= 0 ? elements / parameters[piece.tensor].neuron_size : 0;
    return kFloatBytes *
           (elements * plan.tensors[piece.tensor].state_floats + neurons * neuron_kinds);
  });
}

}  // namespace muond
