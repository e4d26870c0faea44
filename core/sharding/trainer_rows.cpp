#include "core/sharding/trainer_rows.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <set>

#include "core/base/require.h"

namespace muond {
namespace {

// One exchange between views that may have gaps.
class Moves {
 public:
  void send(int peer, const at::Tensor& from) { sends_.push_back({peer, from.contiguous()}); }

  void receive(int peer, const at::Tensor& into) {
    receives_.push_back({peer, into.is_contiguous() ? into : into.new_empty(into.sizes())});
    places_.push_back(into);
  }

  void run(Communicator& comm) {
    comm.exchange(sends_, receives_);
    for (std::size_t i = 0; i < places_.size(); ++i) {
      if (!places_[i].is_same(receives_[i].data)) places_[i].copy_(receives_[i].data);
    }
  }

 private:
  std::vector<Transfer> sends_;
  std::vector<Transfer> receives_;
  std::vector<at::Tensor> places_;
};

}  // namespace

TrainerRows::TrainerRows(const ShardPlan& plan, std::span<const TrainerLayout> layouts,
                         Communicator& comm, at::Device device)
    : plan_(plan),
      layouts_(layouts),
      comm_(comm),
      device_(device),
      in_place_(plan.pieces.size()),
      rows_(plan.pieces.size()),
      gradients_(plan.pieces.size()),
      present_(plan.tensors.size()) {
  for (int index = 0; const Piece& piece : plan.pieces) link(index++, layouts[piece.tensor]);
}

void TrainerRows::link(int index, const TrainerLayout& layout) {
  const Piece& piece = plan_.pieces[index];
  const int me = comm_.rank();
  const ElementOrder& order = plan_.tensors[piece.tensor].order;
  const std::int64_t first = piece.first_row * plan_.tensors[piece.tensor].cols;
  const std::vector<Region> runs =
      order.moves_elements() ? order.regions_of_rows(first, plan_.elements(piece))
                             : Region::of_range(first, plan_.elements(piece), layout.shape);

  std::set<std::vector<std::int64_t>> corners;
  std::int64_t covered = 0;
  // The owner comes first, so that it reads its own copy, and each owner then has another order.
  for (int hop = 0; hop < plan_.world_size; ++hop) {
    const int holder = (piece.rank + hop) % plan_.world_size;
    const Box box = layout.box(holder);
    if (box.elements() == 0) continue;
    const bool is_source = corners.insert(box.offsets).second;
    for (const Region& held : layout.regions(box, order)) {
      for (const Region& run : runs) {
        const Box part = run.box.overlap(held.box);
        covered += is_source ? part.elements() : 0;
        if (part.elements() == 0 || (me != piece.rank && me != holder)) continue;
        if (hop == 0 && part.sizes.size() == 1 && part == run.box) {
          in_place_[index] = held.start_of(part);
        } else {
          links_.push_back({index, holder, is_source, part, run, held});
        }
      }
    }
  }
  require(covered == plan_.elements(piece), "the ranks' parts of parameter ", piece.tensor,
          " overlap or leave a gap");
}

void TrainerRows::collect(std::span<const at::Tensor> weights,
                          std::span<const at::Tensor> gradients) {
  const at::TensorOptions fp32 = at::device(device_).dtype(at::kFloat);
  weights_.assign(weights.begin(), weights.end());
  for (std::size_t tensor = 0; tensor < present_.size(); ++tensor)
    present_[tensor] = plan_.tensors[tensor].trainable && gradients[tensor].defined() ? 1 : 0;
  // An absent gradient counts as zeros, since another rank may have its part.
  const auto gradient_in = [&](const Link& link, int tensor) {
    return gradients[tensor].defined() ? link.of_box(gradients[tensor]).to(at::kFloat)
                                       : at::zeros(link.part.sizes, fp32);
  };

  for (std::size_t index = 0; index < rows_.size(); ++index) {
    const Piece& piece = plan_.pieces[index];
    if (piece.rank != comm_.rank()) continue;
    const std::int64_t elements = plan_.elements(piece);
    if (in_place_[index]) {
      const auto stretch = [&](const at::Tensor& held) {
        return held.view({-1}).narrow(0, *in_place_[index], elements);
      };
      const at::Tensor& gradient = gradients[piece.tensor];
      rows_[index] = stretch(weights[piece.tensor]);
      gradients_[index] =
          gradient.defined() ? stretch(gradient).to(at::kFloat) : at::zeros({elements}, fp32);
    } else {
      rows_[index] = at::empty({elements}, fp32.dtype(layouts_[piece.tensor].type));
      gradients_[index] = at::empty({elements}, fp32);
    }
  }

  Moves moves;
  for (const Link& link : links_) {
    if (!link.is_source) continue;
    const auto [tensor, matrix, first_row, rows, owner] = plan_.pieces[link.piece];
    if (link.holder == owner) {
      link.of_piece(rows_[link.piece]).copy_(link.of_box(weights[tensor]));
      link.of_piece(gradients_[link.piece]).copy_(gradient_in(link, tensor));
    } else if (owner == comm_.rank()) {
      moves.receive(link.holder, link.of_piece(rows_[link.piece]));
      moves.receive(link.holder, link.of_piece(gradients_[link.piece]));
    } else {
      moves.send(owner, link.of_box(weights[tensor]));
      moves.send(owner, gradient_in(link, tensor));
    }
  }
  moves.run(comm_);
}

void TrainerRows::publish(const std::vector<bool>& changed) {
  Moves moves;
  for (const Link& link : links_) {
    const auto [tensor, matrix, first_row, rows, owner] = plan_.pieces[link.piece];
    if (!changed[tensor]) continue;
    if (link.holder == owner) {
      link.of_box(weights_[tensor]).copy_(link.of_piece(rows_[link.piece]));
    } else if (owner == comm_.rank()) {
      moves.send(link.holder, link.of_piece(rows_[link.piece]));
    } else {
      moves.receive(owner, link.of_box(weights_[tensor]));
    }
  }
  moves.run(comm_);
}

void TrainerRows::reset() {
  std::ranges::fill(gradients_, at::Tensor());
  std::ranges::fill(present_, 0);
}

void TrainerRows::release() {
  reset();
  std::ranges::fill(rows_, at::Tensor());
  weights_.clear();
}

}  // namespace muond
