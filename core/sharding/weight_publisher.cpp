#include "core/sharding/weight_publisher.h"

#include <ATen/ops/empty.h>

#include <algorithm>

namespace muond {
namespace {

void resize_storage(const at::Tensor& tensor, std::size_t bytes) {
  const c10::Storage& storage = tensor.storage();
  storage.set_data_ptr_noswap(storage.allocator()->allocate(bytes));
  storage.set_nbytes(bytes);
}

}  // namespace

void free_storage(const at::Tensor& tensor) { resize_storage(tensor, 0); }

WeightPublisher::WeightPublisher(const ShardPlan& plan, Communicator& comm,
                                 std::span<const at::Tensor> weights, bool sharded,
                                 std::span<const at::Tensor> masters)
    : plan_(plan), comm_(comm), sharded_(sharded), weights_(weights.begin(), weights.end()) {
  rows_.resize(plan.pieces.size());
  for (std::size_t index = 0; index < rows_.size(); ++index) {
    const Piece& piece = plan.pieces[index];
    if (!sharded) {
      rows_[index] = place_in_weights(piece);
    } else if (piece.rank == comm.rank()) {
      // For FP32 weights on the masters' device, this is the masters themselves.
      const at::TensorOptions place = weights[piece.tensor].options();
      rows_[index] = masters[index].defined() ? masters[index].view({-1}).to(place)
                                              : at::empty({plan.elements(piece)}, place);
    }
  }
  if (sharded) std::ranges::for_each(weights_, free_storage);
}

ByRank WeightPublisher::bytes(const ShardPlan& plan, std::int64_t element_bytes,
                              bool masters_on_host) {
  const bool is_a_copy = element_bytes != kFloatBytes || masters_on_host;
  return plan.by_rank([&](const Piece& piece) {
    return (plan.elements(piece) - (is_a_copy ? 0 : plan.trained_elements(piece))) * element_bytes;
  });
}

// `detach` would not do: writes through it count as changes to a tensor that a graph has saved.
at::Tensor WeightPublisher::place_in_weights(const Piece& piece) const {
  const std::int64_t first = piece.first_row * plan_.tensors[piece.tensor].cols;
  return weights_[piece.tensor].variable_data().view({-1}).narrow(0, first, plan_.elements(piece));
}

void WeightPublisher::add_transfers(int index, const at::Tensor& place,
                                    std::vector<Transfer>& sends,
                                    std::vector<Transfer>& receives) const {
  const int owner = plan_.pieces[index].rank;
  if (owner != comm_.rank()) {
    receives.push_back({owner, place});
    return;
  }
  // Each owner starts with another peer, so that they do not all queue at rank 0.
  for (int hop = 1; hop < plan_.world_size; ++hop) {
    sends.push_back({(owner + hop) % plan_.world_size, rows_[index]});
  }
}

void WeightPublisher::publish(const std::vector<bool>& changed) {
  if (sharded_) return;
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  for (int index = 0; index < std::ssize(rows_); ++index) {
    if (changed[plan_.pieces[index].tensor]) add_transfers(index, rows_[index], sends, receives);
  }
  comm_.exchange(sends, receives);
}

void WeightPublisher::hold(std::span<const int> now, std::span<const int> next) {
  if (!sharded_) return;
  comm_.finish_exchanges();
  std::erase_if(held_, [&](int tensor) {
    if (std::ranges::count(now, tensor) + std::ranges::count(next, tensor) > 0) return false;
    free_storage(weights_[tensor]);
    return true;
  });
  begin_gather(now);
  comm_.finish_exchanges();
  begin_gather(next);
}

void WeightPublisher::begin_gather(std::span<const int> tensors) {
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  for (const int tensor : tensors) {
    if (!held_.insert(tensor).second) continue;
    resize_storage(weights_[tensor], weights_[tensor].nbytes());
    for (const Piece& piece : std::ranges::equal_range(plan_.pieces, tensor, {}, &Piece::tensor)) {
      const auto index = static_cast<int>(&piece - plan_.pieces.data());
      const at::Tensor place = place_in_weights(piece);
      if (piece.rank == comm_.rank()) place.copy_(rows_[index]);
      add_transfers(index, place, sends, receives);
    }
  }
  comm_.begin_exchange(sends, receives);
}

}  // namespace muond
