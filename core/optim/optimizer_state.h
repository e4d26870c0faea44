#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string_view>
#include <vector>

#include "core/optim/routing.h"
#include "core/sharding/shard_plan.h"

namespace muond {

// The FP32 state of one of this rank's pieces. Each tensor is [rows, n], or undefined where the
// route has no use for it.
struct PieceState {
  // A frozen piece's is a view of its weights, in their type, unless that would round it.
  at::Tensor master;
  at::Tensor momentum;         // Muon's momentum, or Adam's first moment.
  at::Tensor variance;         // Adam's second moment.
  at::Tensor neuron_variance;  // NorMuon's mean squares.
  at::Tensor average;          // Of the master, over the steps.
};

// A parameter's few numbers that every rank keeps.
struct SharedState {
  std::int64_t updates = 0;
  std::vector<float> magma_scores;
};

// One tensor of a PieceState, as checkpoints and the fingerprint see it.
struct StateRows {
  std::string_view kind;
  int parameter;
  std::int64_t first_row;
  at::Tensor values;
};

// All that the optimizer remembers between steps.
struct OptimizerState {
  // By the plan's piece index; empty for other ranks' pieces.
  std::vector<PieceState> pieces;
  // By parameter.
  std::vector<SharedState> shared;

  // Views of every tensor that this rank holds.
  [[nodiscard]] std::vector<StateRows> rows(const ShardPlan& plan) const;
};

inline constexpr std::string_view kMasterKind = "master";
inline constexpr std::string_view kMomentumKind = "momentum";
inline constexpr std::string_view kVarianceKind = "variance";
inline constexpr std::string_view kNeuronVarianceKind = "neuron_variance";
inline constexpr std::string_view kAverageKind = "ema";

// The one place that allocates state, for a fresh start and for a load alike. All of it has its
// starting value, except that masters and averages are left to the caller. Frozen pieces have none.
[[nodiscard]] OptimizerState allocate_state(const OptimizerSettings& settings,
                                            const std::vector<Parameter>& parameters,
                                            const ShardPlan& plan, int rank,
                                            at::TensorOptions place);

// What `allocate_state` takes.
[[nodiscard]] ByRank state_bytes(const OptimizerSettings& settings,
                                 const std::vector<Parameter>& parameters, const ShardPlan& plan);

// How many elements NorMuon counts as one neuron: the last stored dimension, even in a flat view.
[[nodiscard]] inline std::int64_t neuron_size(const Parameter& parameter) {
  return parameter.flattened ? parameter.spec.shape.back() : parameter.cols;
}

}  // namespace muond
