#pragma once

#include <functional>
#include <vector>

#include "core/comm/communicator.h"
#include "core/kernels/kernels.h"
#include "core/optim/optimizer_state.h"
#include "core/sharding/step_rows.h"

namespace muond {

// What the parts of a step work on. A session owns all of it but the communicators.
struct StepContext {
  const OptimizerSettings& settings;
  const std::vector<Parameter>& parameters;
  const ShardPlan& plan;
  Communicator& comm;
  // The same ranks, for sums of numbers that are on the host. It may be `comm`.
  Communicator& host;
  at::Device device;
  const Kernels& kernels;
  OptimizerState& state;
  GradientRows& gradients;
  WeightRows& weights;
  // This rank and its counterparts in the plan's other replicas, which have the same gradients and
  // state. Without them, this rank orthogonalizes their batches too.
  Communicator* replicas = nullptr;
  // Called before and after each batch's Newton-Schulz iterations.
  std::function<void()> mark_iterations = [] {};
};

// One of this rank's pieces of a Muon matrix, and the flat buffer in which its direction leaves and
// its orthogonalized update returns. If lines are chosen, the orthogonalizing rank's buffer is that
// of the whole matrix.
struct MuonPiece {
  int index;
  at::Tensor direction;
  at::Tensor update;
};

}  // namespace muond
