#include <utility>

#include "core/session_plan.h"

namespace muond {

std::vector<RankCost> SessionPlan::costs(at::ScalarType weight_type, bool measures) const {
  const bool on_host = settings.memory.state_on_host;
  // A tensor is gathered for each run of consecutive stages that read it, there and back.
  std::vector<int> gathers(parameters.size());
  std::vector<int> last_place(parameters.size(), -2);
  const int stages = static_cast<int>(settings.stages.size());
  for (int place = 0; place < 2 * stages; ++place) {
    for (const int index : settings.stages[place < stages ? place : 2 * stages - 1 - place]) {
      if (std::exchange(last_place[index], place) < place - 1)
        gathers[index] += reduction.schedule.rounds();
    }
  }

  Traffic traffic(shards.hosts);
  const ByRank state = state_bytes(settings.optimizer, parameters, shards);
  const auto gradients = GradientReducer::costs(shards, reduction, traffic);
  const ByRank kept = WeightPublisher::costs(
      shards, settings.memory.weights, static_cast<std::int64_t>(c10::elementSize(weight_type)),
      on_host, gathers, traffic);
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
