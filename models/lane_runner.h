#pragma once

#include "core/session.h"
#include "models/workload.h"

namespace muond {

// A step's micro-batches, and how many lanes they are dealt to.
struct Lanes {
  int count = 1;
  int micro_batches = 1;
};

// Takes this rank's micro-batches through the model, and hands their gradients to the session.
// With sharded weights it gathers one stage ahead and reduces after each stage, so
// every call is collective, also for a rank that has nothing to run.
class LaneRunner {
 public:
  // All arguments outlive it.
  LaneRunner(Lanes lanes, const Workload& workload, std::span<const at::Tensor> weights,
             Session& session, const Communicator& comm);

  // What a rank holds of whole tensors at its peak: the weights, and the rest if it runs a lane.
  struct Bytes {
    std::int64_t weights = 0;
    std::int64_t gradients = 0;
    // Activations, and one stage's gradients on their way into the lane's.
    std::int64_t pass = 0;
  };
  [[nodiscard]] static Bytes bytes(const Workload& workload, const SessionPlan& plan,
                                   at::ScalarType weight_type, bool measures);

  // All rounds of the step that starts at the run's `first_micro_batch`. Returns the figures of
  // this rank's micro-batches.
  [[nodiscard]] std::vector<Figures> train(std::int64_t first_micro_batch, const StepState& step);

  // Runs that micro-batch forward on rank 0, as `train` would, and keeps nothing but its figures.
  [[nodiscard]] Figures rehearse(std::int64_t micro_batch, const StepState& step);

  // Returns the batch's figures, which are empty for an `index` past the last batch.
  [[nodiscard]] Figures validate(std::int64_t index, const StepState& step);

 private:
  class Walk;

  // `run` is null on a rank that has no batch.
  Figures go_forward(Figures (Workload::*run)(Pass&) const, std::int64_t index,
                     const StepState& step);

  const Workload& workload_;
  std::span<const at::Tensor> weights_;
  Session& session_;
  const Communicator& comm_;
  int lanes_;
  int micro_batches_;
  bool sharded_;
  std::vector<std::vector<int>> stages_;
  // By parameter: the first stage that reads it, after whose backward pass its gradient is whole.
  std::vector<int> first_stage_;
};

}  // namespace muond
