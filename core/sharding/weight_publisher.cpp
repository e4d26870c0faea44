#include "core/sharding/weight_publisher.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty.h>

#include <algorithm>

namespace muond {

void resize_storage(const at::Tensor& tensor, std::size_t bytes) {
  const c10::Storage& storage = tensor.storage();
  storage.set_data_ptr_noswap(storage.allocator()->allocate(bytes));
  storage.set_nbytes(bytes);
}

WeightPublisher::WeightPublisher(const ShardPlan& plan, Communicator& comm,
                                 std::span<const at::Tensor> weights, Copies copies,
                                 std::span<const at::Tensor> masters)
    : plan_(plan),
      comm_(comm),
      copies_(copies),
      weights_(weights.begin(), weights.end()),
      rows_(plan.pieces.size()),
      is_sent_(plan.pieces.size()) {
  for (const at::Tensor& weight : weights_) {
    std::size_t& bytes = storage_bytes_[weight.storage().unsafeGetStorageImpl()];
    bytes = std::max(bytes, weight.storage_offset() * weight.itemsize() + weight.nbytes());
  }
  const int me = comm.rank();
  for (int index = 0; index < std::ssize(rows_); ++index) {
    const Piece& piece = plan.pieces[index];
    const int keeper =
        copies == Copies::kOne ? piece.rank : plan.hosts.gateway(plan.hosts.of(me), piece.rank);
    if (copies == Copies::kOnEachRank) {
      rows_[index] = place_in_weights(index);
    } else if (keeper == me) {
      // For FP32 weights on the masters' device, this is the masters themselves.
      const at::TensorOptions place = weights[piece.tensor].options();
      rows_[index] = masters[index].defined() ? masters[index].view({-1}).to(place)
                                              : at::empty({plan.elements(piece)}, place);
    }
  }
  if (copies != Copies::kOnEachRank) {
    for (const at::Tensor& weight : weights_) resize_storage(weight, 0);
  }
}

ByRank WeightPublisher::costs(const ShardPlan& plan, Copies copies, std::int64_t element_bytes,
                              bool masters_on_host, const std::vector<int>& gathers,
                              Traffic& traffic) {
  const auto bytes = [&](const auto& elements) {
    return plan.by_rank([&](const Piece& piece) { return elements(piece) * element_bytes; });
  };
  const ByRank owned = bytes([&](const Piece& piece) { return plan.elements(piece); });
  const ByRank published = bytes([&](const Piece& piece) { return plan.trained_elements(piece); });
  const ByRank gathered =
      bytes([&](const Piece& piece) { return plan.elements(piece) * gathers[piece.tensor]; });
  const Hosts& hosts = plan.hosts;
  ByRank kept(plan.world_size);
  ByRank spread(plan.world_size);
  for (int owner = 0; owner < plan.world_size; ++owner) {
    for (int host = 0; host < hosts.count(); ++host) {
      const int gateway = hosts.gateway(host, owner);
      traffic.add(owner, gateway, (copies == Copies::kOne ? gathered : published)[owner]);
      spread[gateway] += (copies == Copies::kOnEachRank ? published : gathered)[owner];
      if (copies == Copies::kOnEachHost || gateway == owner) kept[gateway] += owned[owner];
    }
    if (element_bytes == kFloatBytes && !masters_on_host) kept[owner] -= published[owner];
  }
  for (int gateway = 0; gateway < plan.world_size; ++gateway) {
    for (int rank = hosts.first(hosts.of(gateway)); rank < hosts.end(hosts.of(gateway)); ++rank)
      traffic.add(gateway, rank, spread[gateway]);
  }
  return copies == Copies::kOnEachRank ? ByRank(plan.world_size) : kept;
}

// `detach` would not do: writes through it count as changes to a tensor that a graph has saved.
at::Tensor WeightPublisher::place_in_weights(int piece) const {
  const Piece& sent = plan_.pieces[piece];
  const std::int64_t first = sent.first_row * plan_.tensors[sent.tensor].cols;
  return weights_[sent.tensor].variable_data().view({-1}).narrow(0, first, plan_.elements(sent));
}

at::Tensor WeightPublisher::source_of(int piece) const {
  return rows_[piece].defined() ? rows_[piece] : place_in_weights(piece);
}

// Here and below, each sender starts with another peer, so that they do not all queue at the first.
void WeightPublisher::cross(int piece, Exchange& exchange) const {
  const Hosts& hosts = plan_.hosts;
  const int me = comm_.rank();
  const int owner = plan_.pieces[piece].rank;
  if (owner != me && hosts.gateway(hosts.of(me), owner) == me)
    exchange.receive(owner, source_of(piece));
  for (int hop = 1; owner == me && hop < hosts.count(); ++hop)
    exchange.send(hosts.gateway((hosts.of(me) + hop) % hosts.count(), me), rows_[piece]);
}

void WeightPublisher::spread(int piece, Exchange& exchange) const {
  const int me = comm_.rank();
  const int host = plan_.hosts.of(me);
  const int gateway = plan_.hosts.gateway(host, plan_.pieces[piece].rank);
  if (gateway != me) return exchange.receive(gateway, place_in_weights(piece));
  const int first = plan_.hosts.first(host);
  const int size = plan_.hosts.end(host) - first;
  for (int hop = 1; hop < size; ++hop)
    exchange.send(first + (me - first + hop) % size, source_of(piece));
}

void WeightPublisher::begin(std::span<const int> pieces, bool crosses, bool spreads) {
  if (plan_.world_size == 1) return;
  crosses = crosses && plan_.hosts.count() > 1;
  Flight& flight = flights_.emplace_back();
  if (crosses && spreads) flight.spreading.assign(pieces.begin(), pieces.end());
  for (const int piece : pieces) {
    if (crosses) {
      cross(piece, flight.exchange);
    } else if (spreads) {
      spread(piece, flight.exchange);
    }
  }
  flight.exchange.begin(comm_);
}

void WeightPublisher::finish() {
  for (Flight& flight : flights_) {
    flight.exchange.finish(comm_);
    for (const int piece : flight.spreading) spread(piece, flight.exchange);
    flight.exchange.begin(comm_);
  }
  for (Flight& flight : flights_) flight.exchange.finish(comm_);
  flights_.clear();
}

void WeightPublisher::publish_early(std::span<const int> pieces) {
  if (copies_ == Copies::kOne) return;
  for (const int piece : pieces) is_sent_[piece] = true;
  begin(pieces, /*crosses=*/true, /*spreads=*/copies_ == Copies::kOnEachRank);
}

void WeightPublisher::publish(const std::vector<bool>& changed) {
  std::vector<int> rest;
  for (int index = 0; index < std::ssize(rows_); ++index) {
    if (changed[plan_.pieces[index].tensor] && !is_sent_[index]) rest.push_back(index);
  }
  publish_early(rest);
  finish();
  is_sent_.assign(is_sent_.size(), false);
}

void WeightPublisher::hold(std::span<const int> now, std::span<const int> next) {
  if (copies_ == Copies::kOnEachRank) return;
  finish();
  std::erase_if(held_, [&](int tensor) {
    if (std::ranges::count(now, tensor) + std::ranges::count(next, tensor) > 0) return false;
    resize_storage(weights_[tensor], 0);
    return true;
  });
  begin_gather(now);
  finish();
  begin_gather(next);
}

void WeightPublisher::begin_gather(std::span<const int> tensors) {
  std::vector<int> pieces;
  std::vector<at::Tensor> places;
  std::vector<at::Tensor> kept;
  for (const int tensor : tensors) {
    if (!held_.insert(tensor).second) continue;
    if (const c10::Storage& storage = weights_[tensor].storage(); storage.nbytes() == 0)
      resize_storage(weights_[tensor], storage_bytes_.at(storage.unsafeGetStorageImpl()));
    for (const int piece : plan_.pieces_of(tensor)) {
      pieces.push_back(piece);
      if (!rows_[piece].defined()) continue;
      places.push_back(place_in_weights(piece));
      kept.push_back(rows_[piece]);
    }
  }
  if (!kept.empty()) at::_foreach_copy_(places, kept);
  begin(pieces, /*crosses=*/copies_ == Copies::kOne, /*spreads=*/true);
}

}  // namespace muond
