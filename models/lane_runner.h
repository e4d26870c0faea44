#pragma once

#include "core/session.h"
#include "models/workload.h"

namespace muond {

// A replay model has one of each.
[[nodiscard]] inline int lanes_of(const v1::Training& training, bool has_data) {
  return has_data ? training.lanes() : 1;
}
[[nodiscard]] inline int micro_batches_of(const v1::Training& training, bool has_data) {
  return has_data ? training.batch_size() / training.micro_batch_size() : 1;
}

// Takes this rank's micro-batches through the model, stage by stage, and hands their gradients to
// the optimizer. With sharded weights it gathers one stage ahead and reduces after each stage, so
// every call is collective, also for a rank that has nothing to run.
class LaneRunner {
 public:
  // All arguments outlive it.
  LaneRunner(const v1::Job& job, const Workload& workload, std::span<const at::Tensor> weights,
             ShardedOptimizer& optimizer, const Communicator& comm);

  // All rounds of the step that starts at the run's `first_micro_batch`. Returns the figures of
  // this rank's micro-batches.
  [[nodiscard]] std::vector<Pass::Figures> train(std::int64_t first_micro_batch,
                                                 bool measure_logits);

  // Returns the batch's summed loss, or 0 for an `index` past the last batch.
  [[nodiscard]] double validate(std::int64_t index);

 private:
  // `pass` is null on a rank that has none.
  void forward(Pass* pass, bool backward_follows);
  void backward(Pass* pass, std::vector<at::Tensor>& sums, int lanes);

  const Workload& workload_;
  std::span<const at::Tensor> weights_;
  ShardedOptimizer& optimizer_;
  const Communicator& comm_;
  int lanes_;
  int micro_batches_;
  bool sharded_;
  std::vector<std::vector<int>> stages_;
  // By parameter: the first stage that reads it, after whose backward pass its gradient is whole.
  std::vector<int> first_stage_;
};

}  // namespace muond
