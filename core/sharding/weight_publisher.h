#pragma once

#include <map>
#include <set>
#include <span>
#include <vector>

#include "core/comm/exchange.h"
#include "core/sharding/shard_plan.h"

namespace muond {

// Who keeps a row of the weights between its uses: every rank, one on each host, or its owner
// alone.
enum class Copies : std::uint8_t { kOnEachRank, kOnEachHost, kOne };

// Keeps every rank's copy of the weights equal to their owners' rows: all of them all the time, or
// if they are sharded, only those that are being held. A row crosses to each other host once, to
// its gateway there, and then spreads within the host.
class WeightPublisher {
 public:
  // `weights` has one contiguous tensor per tensor of the plan. If they are sharded, the publisher
  // frees and allocates their storage, and `masters`, by piece, has this rank's FP32 rows. `comm`
  // outlives the publisher.
  WeightPublisher(const ShardPlan& plan, Communicator& comm, std::span<const at::Tensor> weights,
                  Copies copies, std::span<const at::Tensor> masters);

  // By rank: the rows that it keeps of sharded weights, beside the masters. It also adds the
  // transfers of a step with this many `gathers` of each tensor to `traffic`.
  [[nodiscard]] static ByRank costs(const ShardPlan& plan, Copies copies,
                                    std::int64_t element_bytes, bool masters_on_host,
                                    const std::vector<int>& gathers, Traffic& traffic);

  // See WeightRows.
  [[nodiscard]] const at::Tensor& rows(int piece) const { return rows_[piece]; }
  void publish_early(std::span<const int> pieces);
  void publish(const std::vector<bool>& changed);

  // Collective. Makes the tensors `now` whole, starts to gather those that are `next`, and frees
  // the rest. Nothing may be held during an update. Without sharding it does nothing.
  void hold(std::span<const int> now, std::span<const int> next);

 private:
  struct Flight {
    Exchange exchange;
    // The pieces that are to spread once it has finished.
    std::vector<int> spreading;
  };

  [[nodiscard]] at::Tensor place_in_weights(int piece) const;
  // The rows that this rank keeps of a piece, or else their place in the weights.
  [[nodiscard]] at::Tensor source_of(int piece) const;
  void begin_gather(std::span<const int> tensors);
  void begin(std::span<const int> pieces, bool crosses, bool spreads);
  void finish();
  void cross(int piece, Exchange& exchange) const;
  void spread(int piece, Exchange& exchange) const;

  const ShardPlan& plan_;
  Communicator& comm_;
  Copies copies_;
  std::vector<at::Tensor> weights_;
  // The size of each of their storages while it is held. Several weights may share one.
  std::map<const c10::StorageImpl*, std::size_t> storage_bytes_;
  std::vector<at::Tensor> rows_;
  std::vector<Flight> flights_;
  // By piece, since the last `publish`.
  std::vector<bool> is_sent_;
  std::set<int> held_;
};

// Gives the tensor and its views new memory without values, or with 0 bytes none. Shapes stay.
void resize_storage(const at::Tensor& tensor, std::size_t bytes);

}  // namespace muond
