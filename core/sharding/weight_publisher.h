#pragma once

#include <set>
#include <span>
#include <vector>

#include "core/comm/communicator.h"
#include "core/sharding/shard_plan.h"
#include "core/sharding/step_rows.h"

namespace muond {

// Keeps every rank's copy of the weights equal to their owners' rows: all of them all the time, or
// if they are sharded, only those that are being held.
class WeightPublisher final : public WeightRows {
 public:
  // `weights` has one contiguous tensor per tensor of the plan. If they are sharded, the publisher
  // frees and allocates their storage, and `masters`, by piece, has this rank's FP32 rows. `comm`
  // outlives the publisher.
  WeightPublisher(const ShardPlan& plan, Communicator& comm, std::span<const at::Tensor> weights,
                  bool sharded, std::span<const at::Tensor> masters);

  // The rows that a publisher of sharded weights keeps beside the masters.
  [[nodiscard]] static ByRank bytes(const ShardPlan& plan, std::int64_t element_bytes,
                                    bool masters_on_host);

  [[nodiscard]] const at::Tensor& rows(int piece) const override { return rows_[piece]; }
  void publish(const std::vector<bool>& changed) override;

  // Collective. Makes the tensors `now` whole, starts to gather those that are `next`, and frees
  // the rest. Nothing may be held during an update. Without sharding it does nothing.
  void hold(std::span<const int> now, std::span<const int> next);

 private:
  [[nodiscard]] at::Tensor place_in_weights(const Piece& piece) const;
  void begin_gather(std::span<const int> tensors);
  void add_transfers(int index, const at::Tensor& place, std::vector<Transfer>& sends,
                     std::vector<Transfer>& receives) const;

  const ShardPlan& plan_;
  Communicator& comm_;
  bool sharded_;
  std::vector<at::Tensor> weights_;
  std::vector<at::Tensor> rows_;
  std::set<int> held_;
};

// Gives a tensor's memory back, keeping its shape. Its views, and graphs that saved it, are valid
// again when the storage is filled again.
void free_storage(const at::Tensor& tensor);

}  // namespace muond
