#include <ATen/core/functional.h>

#include <utility>

#include "core/session_plan.h"
#include "core/sharding/team_rows.h"

namespace muond {

std::vector<RankCost> SessionPlan::costs(at::ScalarType weight_type, bool measures,
                                         Traffic traffic) const {
  const bool on_host = settings.memory.state_on_host;
  // A tensor is gathered for each run of consecutive stages that read it, there and back. The stage
  // before the last stays while the last takes both of its turns.
  std::vector<int> gathers(parameters.size());
  std::vector<int> last_place(parameters.size(), -2);
  const int stages = static_cast<int>(settings.stages.size());
  for (int place = 0; place < 2 * stages; ++place) {
    for (const int index : settings.stages[place < stages ? place : 2 * stages - 1 - place]) {
      if (std::exchange(last_place[index], place) < (place == stages + 1 ? stages - 2 : place - 1))
        gathers[index] += reduction.schedule.rounds();
    }
  }

  std::vector<GradientReducer::Bytes> gradients(shards.world_size);
  ByRank kept(shards.world_size);
  for (const Team& team : teams) {
    Traffic moved(team.shards.hosts);
    const auto sums = GradientReducer::costs(team.shards, reduction_of(team, reduction), moved);
    const ByRank rows = WeightPublisher::costs(
        team.shards, settings.memory.weights,
        static_cast<std::int64_t>(c10::elementSize(weight_type)), on_host,
        c10::fmap(team.tensors, [&](int tensor) { return gathers[tensor]; }), moved);
    for (int member = 0; member < team.shards.world_size; ++member) {
      const int rank = team.rank_of(member);
      gradients[rank].kept += sums[member].kept;
      gradients[rank].arriving += sums[member].arriving;
      gradients[rank].result += sums[member].result;
      kept[rank] += rows[member];
      traffic.sent[rank] += moved.sent[member];
      traffic.sent_away[rank] += moved.sent_away[member];
      traffic.received_from_away[rank] += moved.received_from_away[member];
    }
  }
  if (settings.memory.has_masters_in_weights(weight_type)) {
    for (const Piece& piece : shards.pieces)
      kept[piece.rank] -= shards.trained_elements(piece) * kFloatBytes;
  }
  const ByRank state = state_bytes(settings.optimizer, parameters, shards);
  const ByRank probe = StepProbe::bytes(shards, on_host);
  const std::vector<MuonUpdate::Cost> muon =
      MuonUpdate::costs(settings.optimizer, settings.hardware, shards, overlaps_update(), traffic);

  std::vector<RankCost> costs;
  costs.reserve(shards.world_size);
  for (int rank = 0; rank < shards.world_size; ++rank) {
    costs.push_back({
        .state_bytes = state[rank],
        .lasting_bytes = (on_host ? 0 : state[rank]) + kept[rank] + muon[rank].buffer_bytes,
        .update_bytes = muon[rank].workspace_bytes + (measures ? probe[rank] : 0),
        .gradients = gradients[rank],
        .sent_bytes = traffic.sent[rank],
        .sent_away_bytes = traffic.sent_away[rank],
        .received_from_away_bytes = traffic.received_from_away[rank],
        .matrices = muon[rank].matrices,
        .newton_schulz_flops = muon[rank].flops,
    });
  }
  return costs;
}

}  // namespace muond
