#include "core/session_plan.h"

#include <numeric>

#include "core/optim/checks.h"

namespace muond {
namespace {

PlanOptions plan_options(const SessionSettings& settings, int world_size) {
  // A GPU needs large batches to fill it. A CPU gains nothing from them, and they coarsen the
  // balance.
  const bool on_gpu = settings.hardware == NsHardware::kGpu;
  return {.world_size = world_size,
          .layout = settings.layout,
          .cost =
              [&](std::int64_t rows, std::int64_t cols) {
                return choose_ns_method(settings.optimizer, settings.hardware, rows, cols)
                    .flops(rows, cols);
              },
          .batch_elements = settings.batch_elements.value_or(on_gpu ? 1 << 25 : 0),
          .buffer_elements = settings.buffer_elements.value_or(on_gpu ? 1 << 26 : 1 << 23),
          .fixed_rows = settings.fixed_rows};
}

}  // namespace

SessionPlan::SessionPlan(const std::vector<ParameterSpec>& specs, SessionSettings given,
                         int world_size)
    : settings(std::move(given)) {
  check_specs(specs);
  check_settings(settings.optimizer, settings.routing);
  parameters = route_parameters(specs, settings.routing);
  std::vector<TensorRows> tensors;
  tensors.reserve(parameters.size());
  for (const Parameter& p : parameters) {
    const bool trainable = p.route != Route::kFrozen;
    const int moments = p.route == Route::kMuon ? 1 : 2;
    tensors.push_back({p.rows, p.cols, p.matrix_rows, trainable ? 1 + moments : 1, trainable});
  }
  shards = plan_shards(std::move(tensors), plan_options(settings, world_size));
}

std::vector<RankCost> SessionPlan::costs(int lanes, at::ScalarType weight_type,
                                         bool measures) const {
  const auto [sharded, on_host] = settings.residence;
  const auto weight_bytes = static_cast<std::int64_t>(c10::elementSize(weight_type));
  const int peers = shards.world_size - 1;
  const int rounds = (lanes + peers) / shards.world_size;
  const ByRank state = state_bytes(settings.optimizer, parameters, shards);
  const ByRank reducer = GradientReducer::bytes(shards, rounds);
  const ByRank publisher = WeightPublisher::bytes(shards, weight_bytes, on_host);
  const ByRank probe = StepProbe::bytes(shards, settings.hardware == NsHardware::kGpu, on_host);
  const std::vector<MuonUpdate::Cost> muon =
      MuonUpdate::costs(settings.optimizer, settings.hardware, shards);
  const ByRank owned = shards.by_rank([&](const Piece& piece) { return shards.elements(piece); });
  const ByRank trained =
      shards.by_rank([&](const Piece& piece) { return shards.trained_elements(piece); });
  const std::int64_t all_trained = std::reduce(trained.begin(), trained.end());

  std::vector<RankCost> costs;
  for (int rank = 0; rank <= peers; ++rank) {
    const int own_lanes = (lanes + peers - rank) / shards.world_size;
    // Sharded weights are gathered for each round's forward pass, and again for its backward pass.
    const std::int64_t published = sharded ? owned[rank] * 2 * rounds : trained[rank];
    costs.push_back({
        .state_bytes = state[rank],
        .lasting_bytes = (on_host ? 0 : state[rank]) + reducer[rank] +
                         (sharded ? publisher[rank] : 0) + muon[rank].buffer_bytes,
        .update_bytes = muon[rank].workspace_bytes + (measures ? probe[rank] : 0),
        .sent_bytes = muon[rank].sent_bytes + published * weight_bytes * peers +
                      own_lanes * (all_trained - trained[rank]) * kFloatBytes,
        .matrices = muon[rank].matrices,
        .newton_schulz_flops = muon[rank].flops,
    });
  }
  return costs;
}

}  // namespace muond
