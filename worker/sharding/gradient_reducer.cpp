#include "worker/sharding/gradient_reducer.h"

#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/zeros.h>

#include "worker/sharding/arena.h"

namespace muond {

GradientReducer::GradientReducer(const ShardPlan& plan, Communicator& comm, at::Device device)
    : plan_(plan),
      comm_(comm),
      device_(device),
      sums_(plan.pieces.size()),
      present_(plan.tensors.size()) {
  const int peers = plan.world_size - 1;
  WaveDealer dealer(plan.world_size, plan.buffer_elements);
  for (int index = 0; index < std::ssize(plan.pieces); ++index) {
    const Piece& piece = plan.pieces[index];
    if (!plan.tensors[piece.tensor].trainable) continue;
    const std::size_t wave = dealer.deal(piece.rank, plan.elements(piece) * peers);
    if (wave == waves_.size()) waves_.emplace_back();
    waves_[wave].push_back({index, {}});
  }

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
    sums_[slot->piece] = at::zeros({elements}, at::device(device).dtype(at::kFloat));
    slot->copies =
        inbox.view(offset, elements * peers, at::kFloat).view({peers, elements}).unbind();
    slot->copies.emplace(slot->copies.begin() + comm.rank());
  }
}

void GradientReducer::reset() {
  std::ranges::fill(present_, 0);
  empty_ = true;
}

void GradientReducer::add_round(std::span<const at::Tensor> gradients, int lanes) {
  std::vector<at::Tensor> flat;
  if (comm_.rank() < lanes) {
    TORCH_CHECK(gradients.size() == plan_.tensors.size(), "a lane gives one gradient per tensor");
    flat.resize(gradients.size());
  }
  for (std::size_t index = 0; index < flat.size(); ++index) {
    const TensorRows& tensor = plan_.tensors[index];
    if (!tensor.trainable) continue;
    const std::int64_t elements = tensor.rows * tensor.cols;
    // An absent gradient travels as zeros, so that what is sent depends on the plan alone.
    if (gradients[index].defined()) {
      TORCH_CHECK(gradients[index].scalar_type() == at::kFloat, "lanes accumulate in FP32");
      present_[index] = 1;
      flat[index] = gradients[index].contiguous().view({elements});
    } else {
      flat[index] = at::zeros({elements}, at::device(device_).dtype(at::kFloat));
    }
  }
  for (const std::vector<Slot>& wave : waves_) reduce_wave(wave, flat, lanes);
  empty_ = false;
}

void GradientReducer::reduce_wave(const std::vector<Slot>& wave, std::span<const at::Tensor> flat,
                                  int lanes) {
  const int me = comm_.rank();
  const auto own_rows = [&](const Piece& piece) {
    const std::int64_t cols = plan_.tensors[piece.tensor].cols;
    return flat[piece.tensor].narrow(0, piece.first_row * cols, piece.rows * cols);
  };

  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  std::vector<at::Tensor> sums;
  std::vector<std::vector<at::Tensor>> terms(lanes);
  for (const Slot& slot : wave) {
    const Piece& piece = plan_.pieces[slot.piece];
    if (piece.rank != me) {
      if (me < lanes) sends.push_back({piece.rank, own_rows(piece)});
      continue;
    }
    sums.push_back(sums_[slot.piece]);
    for (int lane = 0; lane < lanes; ++lane) {
      terms[lane].push_back(lane == me ? own_rows(piece) : slot.copies[lane]);
      if (lane != me) receives.push_back({lane, slot.copies[lane]});
    }
  }
  comm_.exchange(sends, receives);

  if (sums.empty()) return;
  for (int lane = 0; lane < lanes; ++lane) {
    if (empty_ && lane == 0) {
      at::_foreach_copy_(sums, terms[lane]);
    } else {
      at::_foreach_add_(sums, terms[lane]);
    }
  }
}

}  // namespace muond
