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

std::int64_t state_width(const StateKind& kind, const FullRoute& parameter) {
  if (kind.per == Per::kLongerSide)
    return lines_per_row(std::ranges::min(parameter.matrix_rows), parameter.cols);
  return parameter.cols / (kind.per == Per::kNeuron ? parameter.neuron_size : 1);
}

Shape orthogonalized_shape(const MuonSettings& muon, std::int64_t rows, std::int64_t cols) {
  const std::optional<Lines> lines = lines_chosen_by(AllVariants::chosen_by(muon), rows, cols);
  if (!lines) return {rows, cols};
  return lines->are_rows ? Shape{lines->chosen, cols} : Shape{rows, lines->chosen};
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
                              int rank, at::TensorOptions place,
                              std::span<const at::Tensor> masters) {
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
      if (kind.name == kMaster.name && !masters.empty()) {
        tensors[kind] =
            masters[piece.tensor].view({parameter.rows, -1}).narrow(0, piece.first_row, piece.rows);
        continue;
      }
      tensors[kind] =
          at::full({piece.rows, state_width(kind, parameter)}, kind.start, place.dtype(at::kFloat));
    }
  }
  return state;
}

ByRank state_bytes(const OptimizerSettings& settings, const std::vector<Parameter>& parameters,
                   const ShardPlan& plan) {
  const std::vector<StateKind> kinds = state_kinds(settings, Route::kMuon);
  return plan.by_rank([&](const Piece& piece) {
    std::int64_t floats = plan.trained_elements(piece) * plan.tensors[piece.tensor].state_floats;
    for (const StateKind& kind : kinds) {
      if (piece.matrix >= 0 && kind.per != Per::kElement && kind.per != Per::kMatrix)
        floats += piece.rows * state_width(kind, parameters[piece.tensor]);
    }
    return kFloatBytes * floats;
  });
}

}  // namespace muond
