#include "core/sharding/trainer_rows.h"

#include <ATen/ops/zeros.h>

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
      comm_(comm),
      device_(device),
      layouts_(layouts),
      in_place_(plan.pieces.size()),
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

  std::int64_t covered = 0;
  for (int holder = 0; holder < plan_.world_size; ++holder) {
    if (layout.boxes[holder].elements() == 0) continue;
    for (const Region& held : layout.regions(layout.boxes[holder], order)) {
      for (const Region& run : runs) {
        const Box part = run.box.overlap(held.box);
        covered += part.elements();
        if (part.elements() == 0 || (me != piece.rank && me != holder)) continue;
        if (holder == piece.rank && part.sizes.size() == 1 && part == run.box) {
          in_place_[index] = held.start_of(part);
        } else {
          links_.push_back({index, holder, part, run, held});
        }
      }
    }
  }
  require(covered == plan_.elements(piece), "the ranks' parts of parameter ", piece.tensor,
          " overlap or leave a gap");
}

void TrainerRows::collect(std::vector<at::Tensor> weights, std::vector<at::Tensor> gradients) {
  for (std::size_t tensor = 0; tensor < present_.size(); ++tensor) {
    if (!plan_.tensors[tensor].trainable) continue;
    present_[tensor] = gradients[tensor].defined() ? 1 : 0;
    if (gradients[tensor].defined()) continue;
    // An absent gradient counts as zeros, since another rank may have its part.
    gradients[tensor] = at::zeros({layouts_[tensor].boxes[comm_.rank()].elements()},
                                  at::device(device_).dtype(at::kFloat));
  }
  weights_ = put_together(std::move(weights), /*as_float=*/false);
  gradients_ = put_together(std::move(gradients), /*as_float=*/true);
}

Spread TrainerRows::collect_state(std::vector<at::Tensor> held) const {
  return put_together(std::move(held), /*as_float=*/false);
}

Spread TrainerRows::put_together(std::vector<at::Tensor> held, bool as_float) const {
  Spread spread{std::move(held), std::vector<at::Tensor>(plan_.pieces.size())};
  const auto type_of = [&](const at::Tensor& box) {
    return as_float ? at::kFloat : box.scalar_type();
  };
  for (std::size_t index = 0; index < spread.rows.size(); ++index) {
    const Piece& piece = plan_.pieces[index];
    const at::Tensor& box = spread.held[piece.tensor];
    if (piece.rank != comm_.rank() || !box.defined()) continue;
    const std::int64_t elements = plan_.elements(piece);
    const std::optional<std::int64_t>& start = in_place_[index];
    spread.rows[index] = start ? box.view({-1}).narrow(0, *start, elements).to(type_of(box))
                               : box.new_empty({elements}, type_of(box));
  }

  Moves moves;
  for (const auto& [piece, holder, part, in_piece, in_box] : links_) {
    const at::Tensor& box = spread.held[plan_.pieces[piece].tensor];
    const int owner = plan_.pieces[piece].rank;
    if (!box.defined()) continue;
    if (holder == owner) {
      in_piece.view(spread.rows[piece], part).copy_(in_box.view(box, part));
    } else if (owner == comm_.rank()) {
      moves.receive(holder, in_piece.view(spread.rows[piece], part));
    } else {
      moves.send(owner, in_box.view(box, part).to(type_of(box)));
    }
  }
  moves.run(comm_);
  return spread;
}

void TrainerRows::publish(const std::vector<bool>& changed) {
  changed_ = changed;
  hand_back(weights_, changed);
}

void TrainerRows::hand_back(const Spread& spread, const std::vector<bool>& changed) const {
  Moves moves;
  for (const auto& [piece, holder, part, in_piece, in_box] : links_) {
    const at::Tensor& box = spread.held[plan_.pieces[piece].tensor];
    const int owner = plan_.pieces[piece].rank;
    if (!changed[plan_.pieces[piece].tensor] || !box.defined()) continue;
    if (holder == owner) {
      in_box.view(box, part).copy_(in_piece.view(spread.rows[piece], part));
    } else if (owner == comm_.rank()) {
      moves.send(holder, in_piece.view(spread.rows[piece], part));
    } else {
      moves.receive(owner, in_box.view(box, part));
    }
  }
  moves.run(comm_);
}

void TrainerRows::reset() {
  gradients_ = {};
  std::ranges::fill(present_, 0);
}

void TrainerRows::release() {
  reset();
  weights_ = {};
}

}  // namespace muond
