#include "core/sharding/gradient_reducer.h"

#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/zeros.h>

#include "core/sharding/arena.h"

namespace muond {

GradientReducer::GradientReducer(const ShardPlan& plan, Communicator& comm, at::Device device)
    : plan_(plan),
      comm_(comm),
      options_(at::device(device).dtype(at::kFloat)),
      sums_(plan.pieces.size()),
      present_(plan.tensors.size()),
      rounds_(plan.tensors.size()) {
  const int peers = plan.world_size - 1;
  WaveDealer dealer(plan.world_size, plan.buffer_elements);
  for (int index = 0; index < std::ssize(plan.pieces); ++index) {
    const Piece& piece = plan.pieces[index];
    if (!plan.tensors[piece.tensor].trainable) continue;
    const std::size_t wave = dealer.deal(piece.rank, plan.elements(piece) * peers);
    if (wave == waves_.size()) waves_.emplace_back();
    waves_[wave].push_back({index, {}});
  }
  if (peers == 0) return;

  Arena inbox;
  std::vector<std::pair<Slot*, std::int64_t>> offsets;
  for (std::vector<Slot>& wave : waves_) {
    inbox.rewind();
    for (Slot& slot : wave) {
      const Piece& piece = plan.pieces[slot.piece];
      if (piece.rank != comm.rank()) continue;
      offsets.emplace_back(&slot, inbox.reserve(plan.elements(piece) * peers, at::kFloat));
    }
  }
  inbox.allocate(device);
  for (const auto& [slot, offset] : offsets) {
    const std::int64_t elements = plan.elements(plan.pieces[slot->piece]);
    sums_[slot->piece] = at::zeros({elements}, options_);
    slot->copies =
        inbox.view(offset, elements * peers, at::kFloat).view({peers, elements}).unbind();
    slot->copies.emplace(slot->copies.begin() + comm.rank());
  }
}

ByRank GradientReducer::bytes(const ShardPlan& plan, int rounds) {
  const int peers = plan.world_size - 1;
  ByRank all = plan.by_rank([&](const Piece& piece) { return plan.trained_elements(piece); });
  for (std::int64_t& own : all)
    own = kFloatBytes *
          ((peers > 0 || rounds > 1 ? own : 0) + std::min(plan.buffer_elements, own * peers));
  return all;
}

void GradientReducer::reset() {
  std::ranges::fill(present_, 0);
  std::ranges::fill(rounds_, 0);
  if (plan_.world_size == 1) std::ranges::fill(sums_, at::Tensor());
}

void GradientReducer::add_round(std::span<const at::Tensor> gradients, int lanes,
                                const std::vector<bool>& chosen) {
  const bool has_lane = comm_.rank() < lanes;
  TORCH_CHECK(!has_lane || gradients.size() == plan_.tensors.size(),
              "a lane gives one gradient per tensor");
  std::vector<at::Tensor> flat(plan_.tensors.size());
  for (std::size_t index = 0; has_lane && index < flat.size(); ++index) {
    const TensorRows& tensor = plan_.tensors[index];
    if (!tensor.trainable || !chosen[index]) continue;
    const std::int64_t elements = tensor.rows * tensor.cols;
    // An absent gradient travels as zeros, so that what is sent depends on the plan alone.
    if (gradients[index].defined()) {
      TORCH_CHECK(gradients[index].scalar_type() == at::kFloat, "lanes accumulate in FP32");
      present_[index] = 1;
      flat[index] = gradients[index].contiguous().view({elements});
    } else {
      flat[index] = at::zeros({elements}, options_);
    }
  }
  for (const std::vector<Slot>& wave : waves_) {
    std::vector<const Slot*> slots;
    for (const Slot& slot : wave) {
      if (chosen[plan_.pieces[slot.piece].tensor]) slots.push_back(&slot);
    }
    plan_.world_size == 1 ? add_alone(slots, flat) : reduce(slots, flat, lanes);
  }
  for (std::size_t index = 0; index < flat.size(); ++index) rounds_[index] += chosen[index] ? 1 : 0;
}

at::Tensor GradientReducer::rows_of(const Piece& piece, std::span<const at::Tensor> flat) const {
  const std::int64_t cols = plan_.tensors[piece.tensor].cols;
  return flat[piece.tensor].narrow(0, piece.first_row * cols, piece.rows * cols);
}

// A lone rank's first lane is its sum so far, which saves a copy of all gradients.
void GradientReducer::add_alone(std::span<const Slot* const> slots,
                                std::span<const at::Tensor> flat) {
  for (const Slot* slot : slots) {
    const Piece& piece = plan_.pieces[slot->piece];
    at::Tensor& sum = sums_[slot->piece];
    const int rounds = rounds_[piece.tensor];
    const at::Tensor term = rows_of(piece, flat);
    if (rounds > 1) {
      sum.add_(term);
    } else {
      sum = rounds == 0 ? term : sum.add(term);
    }
  }
}

void GradientReducer::reduce(std::span<const Slot* const> slots, std::span<const at::Tensor> flat,
                             int lanes) {
  struct Terms {
    std::vector<at::Tensor> sums;
    std::vector<at::Tensor> values;
  };
  const int me = comm_.rank();
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  Terms first;
  std::vector<Terms> later(lanes);
  for (const Slot* slot : slots) {
    const Piece& piece = plan_.pieces[slot->piece];
    if (piece.rank != me) {
      if (me < lanes) sends.push_back({piece.rank, rows_of(piece, flat)});
      continue;
    }
    for (int lane = 0; lane < lanes; ++lane) {
      Terms& terms = lane == 0 && rounds_[piece.tensor] == 0 ? first : later[lane];
      terms.sums.push_back(sums_[slot->piece]);
      terms.values.push_back(lane == me ? rows_of(piece, flat) : slot->copies[lane]);
      if (lane != me) receives.push_back({lane, slot->copies[lane]});
    }
  }
  if (sends.empty() && receives.empty() && first.sums.empty() && later.front().sums.empty()) return;
  comm_.exchange(sends, receives);

  if (!first.sums.empty()) at::_foreach_copy_(first.sums, first.values);
  for (const Terms& terms : later) {
    if (!terms.sums.empty()) at::_foreach_add_(terms.sums, terms.values);
  }
}

}  // namespace muond
