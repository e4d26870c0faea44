#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "core/optim/routing.h"
#include "core/sharding/shard_plan.h"
#include "core/variants/variants.h"

namespace muond {

inline constexpr StateKind kMaster{"master", "weights"};
// Muon's momentum, or Adam's first moment.
inline constexpr StateKind kMomentum{"momentum", "momentum"};
inline constexpr StateKind kVariance{"variance", "second moment"};
inline constexpr StateKind kAverage{"ema", "average"};

// The one list of what a parameter on this route keeps. A frozen one has only its master.
[[nodiscard]] std::vector<StateKind> state_kinds(const OptimizerSettings& settings, Route route,
                                                 bool is_averaged = false);

// The numbers that each row has of a kind that lies with the rows.
[[nodiscard]] std::int64_t state_width(const StateKind& kind, const FullRoute& parameter);

// What goes to Newton-Schulz of such a matrix.
[[nodiscard]] Shape orthogonalized_shape(const MuonSettings& muon, std::int64_t rows,
                                         std::int64_t cols);

// The FP32 state of one piece. Each tensor is [rows, n]. A frozen piece's master is a view of its
// weights, in their type, unless that would round it.
struct PieceState {
  // Undefined for a kind that the piece does not have.
  [[nodiscard]] at::Tensor& operator[](const StateKind& kind) { return by_kind[kind.name]; }

  std::map<std::string_view, at::Tensor> by_kind;
};

// A parameter's few numbers that every rank keeps.
struct SharedState {
  std::int64_t updates = 0;
  // By kind, a number for each matrix.
  std::map<std::string, std::vector<float>, std::less<>> per_matrix;
};

// One tensor of a PieceState, as checkpoints and the fingerprint see it.
struct StateRows {
  std::string_view kind;
  int parameter;
  std::int64_t first_row;
  at::Tensor values;
};

// All that the optimizer remembers between steps. A step reads the tensors anew, so its owner may
// put others in their place before each.
struct OptimizerState {
  // By the plan's piece index; empty for other ranks' pieces.
  std::vector<PieceState> pieces;
  // By parameter.
  std::vector<SharedState> shared;

  // Views of every tensor that this rank holds.
  [[nodiscard]] std::vector<StateRows> rows(const ShardPlan& plan) const;
};

// The one place that allocates state, for a fresh start and for a load alike. All of it has its
// starting value, except that masters and averages are left to the caller. Frozen pieces have none.
// `masters`, if given, has each parameter whole, and the rank takes its rows of those as they lie.
[[nodiscard]] OptimizerState allocate_state(const OptimizerSettings& settings,
                                            const std::vector<Parameter>& parameters,
                                            const ShardPlan& plan, int rank,
                                            at::TensorOptions place,
                                            std::span<const at::Tensor> masters = {});

// What `allocate_state` takes.
[[nodiscard]] ByRank state_bytes(const OptimizerSettings& settings,
                                 const std::vector<Parameter>& parameters, const ShardPlan& plan);

}  // namespace muond
