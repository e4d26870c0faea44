#include "core/state/row_gatherer.h"

#include <ATen/ops/empty.h>

namespace muond {

RowGatherer::RowGatherer(const StepContext& context, const std::vector<bool>& keeps_master)
    : context_(context) {
  ShardPlan alone = context.plan;
  for (Piece& piece : alone.pieces) piece.rank = 0;
  shapes_ = allocate_state(context.settings, context.parameters, alone, 0, at::kMeta);
  for (std::size_t index = 0; const Piece& piece : alone.pieces) {
    if (!keeps_master[piece.tensor]) shapes_.pieces[index][kMaster].reset();
    ++index;
  }
}

std::vector<StateRows> RowGatherer::gather(const Wants& wants, at::Device device) const {
  const ShardPlan& plan = context_.plan;
  const int me = context_.comm.rank();
  const std::vector<StateRows> owned = context_.state.rows(plan);
  const std::vector<StateRows> all = shapes_.rows(plan);

  std::vector<StateRows> gathered;
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  auto next_owned = owned.begin();
  auto piece = plan.pieces.begin();
  for (const StateRows& rows : all) {
    while (piece->tensor != rows.parameter || piece->first_row != rows.first_row) ++piece;
    if (piece->rank == me) {
      const at::Tensor& values = (next_owned++)->values;
      for (int rank = 0; rank < plan.world_size; ++rank) {
        if (rank != me && wants(rank, *piece)) sends.push_back({rank, values.to(context_.device)});
      }
    } else if (wants(me, *piece)) {
      gathered.push_back(rows);
      gathered.back().values =
          at::empty(rows.values.sizes(), at::device(context_.device).dtype(at::kFloat));
      receives.push_back({piece->rank, gathered.back().values});
    }
    if (&rows != &all.back() && (&rows + 1)->parameter == rows.parameter) continue;
    context_.comm.exchange(sends, receives);
    for (StateRows& arrived : std::span(gathered).last(receives.size()))
      arrived.values = arrived.values.to(device);
    sends.clear();
    receives.clear();
  }
  return gathered;
}

}  // namespace muond
