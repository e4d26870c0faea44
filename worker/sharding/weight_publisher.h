#pragma once

#include <span>
#include <vector>

#include "worker/comm/communicator.h"
#include "worker/sharding/shard_plan.h"

namespace muond {

// Keeps every rank's copy of the weights equal to their owners' rows.
class WeightPublisher {
 public:
  // `weights` has one contiguous tensor per tensor of the plan. `comm` outlives the publisher.
  WeightPublisher(const ShardPlan& plan, Communicator& comm, std::span<const at::Tensor> weights);

  // Where the owner of a piece writes its new weights, flat.
  [[nodiscard]] const at::Tensor& rows(int piece) const { return rows_[piece]; }

  // Collective. Sends the rows of the tensors marked in `changed`, which is the same on all ranks.
  void publish(const std::vector<bool>& changed);

 private:
  const ShardPlan& plan_;
  Communicator& comm_;
  std::vector<at::Tensor> rows_;
};

}  // namespace muond
