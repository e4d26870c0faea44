#pragma once

#include "core/session.h"
#include "models/model_weights.h"

namespace muond {

// A step's micro-batches, and how many lanes they are dealt to.
struct Lanes {
  int count = 1;
  int micro_batches = 1;
};

// Takes this rank's micro-batches through the model, and hands their gradients to the session
// during the backward pass. With sharded weights it also gathers one stage ahead. Every call is
// collective, also for a rank that has nothing to run.
class LaneRunner {
 public:
  // All arguments outlive it. The session has the lanes' count and the workload's stages, and
  // `comm` is its communicator.
  LaneRunner(int micro_batches, const Workload& workload, ModelWeights& weights, Session& session,
             Communicator& comm);

  // What a rank holds of whole tensors at its peak: the weights, and the rest if it runs a lane.
  struct Bytes {
    std::int64_t weights = 0;
    // The gradients of the running lane that it has not yet handed over.
    std::int64_t gradients = 0;
    // Activations, and any gradients on their way into the lane's.
    std::int64_t pass = 0;
  };
  [[nodiscard]] static Bytes bytes(const Workload& workload, const SessionPlan& plan, int rank,
                                   int micro_batches, at::ScalarType weight_type, bool measures);
  // The tokens that go to other ranks' experts and back in a step, if all experts get as many.
  [[nodiscard]] static Traffic traffic(const Workload& workload, const SessionPlan& plan,
                                       int micro_batches, at::ScalarType weight_type);

  // All rounds of the step that starts at the run's `first_micro_batch`. Returns the results of
  // this rank's micro-batches.
  [[nodiscard]] std::vector<PassResult> train(std::int64_t first_micro_batch,
                                              const StepState& step);

  // Lets the workload read this rank's first micro-batch of that step. It is not collective.
  void read_ahead(std::int64_t first_micro_batch) const;

  // Runs that micro-batch forward on every rank, as `train` would, and keeps nothing but its
  // results.
  [[nodiscard]] PassResult rehearse(std::int64_t micro_batch, const StepState& step);

  // Returns the batch's results, which are empty for an `index` past the last batch.
  [[nodiscard]] PassResult validate(std::int64_t index, const StepState& step);

  // Gives `work` the weights for at most one forward pass. It may differ between the ranks.
  void go_forward(std::int64_t index, const StepState& step,
                  const std::function<void(Pass&)>& work);

 private:
  class Walk;

  const Workload& workload_;
  ModelWeights& weights_;
  Session& session_;
  Communicator& comm_;
  const ExpertPlaces& places_;
  const LaneSchedule& schedule_;
  int micro_batches_;
  const std::vector<std::vector<int>>& stages_;
  // The parameters that are handed over together, in the order in which their gradients end: a
  // stage's, or parts of a model's single stage.
  std::vector<std::vector<int>> buckets_;
};

}  // namespace muond
