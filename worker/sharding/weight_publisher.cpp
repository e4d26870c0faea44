#include "worker/sharding/weight_publisher.h"

namespace muond {

WeightPublisher::WeightPublisher(const ShardPlan& plan, Communicator& comm,
                                 std::span<const at::Tensor> weights)
    : plan_(plan), comm_(comm) {
  rows_.reserve(plan.pieces.size());
  for (const Piece& piece : plan.pieces) {
    const std::int64_t first = piece.first_row * plan.tensors[piece.tensor].cols;
    rows_.push_back(
        weights[piece.tensor].detach().view({-1}).narrow(0, first, plan.elements(piece)));
  }
}

void WeightPublisher::publish(const std::vector<bool>& changed) {
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  for (std::size_t index = 0; index < rows_.size(); ++index) {
    const Piece& piece = plan_.pieces[index];
    if (!changed[piece.tensor]) continue;
    if (piece.rank != comm_.rank()) {
      receives.push_back({piece.rank, rows_[index]});
      continue;
    }
    // Each owner starts with another peer, so that they do not all queue at rank 0.
    for (int hop = 1; hop < plan_.world_size; ++hop) {
      sends.push_back({(piece.rank + hop) % plan_.world_size, rows_[index]});
    }
  }
  comm_.exchange(sends, receives);
}

}  // namespace muond
