#include "core/session_plan.h"

#include <c10/util/accumulate.h>

#include <numeric>

#include "core/base/require.h"
#include "core/optim/checks.h"
#include "core/sharding/gradient_reducer.h"
#include "core/sharding/weight_publisher.h"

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
          .buffer_elements = settings.buffer_elements.value_or(on_gpu ? 1 << 26 : 1 << 23)};
}

void check_holding(const Holding& holding, const Parameter& p, int world_size) {
  const std::string& name = p.spec.name;
  require(holding.type == at::kFloat || holding.type == at::kBFloat16 || holding.type == at::kHalf,
          name, " must be FP32, BF16 or FP16");
  require(!holding.shape.empty() && c10::multiply_integers(holding.shape) == p.rows * p.cols &&
              (holding.boxes.empty() || std::ssize(holding.boxes) == world_size),
          "the holding of ", name, " does not fit its shape or the rank count");
  for (const Box& box : holding.boxes) {
    const Box whole{std::vector<std::int64_t>(holding.shape.size()), holding.shape};
    require(box.offsets.size() == whole.sizes.size() && box.sizes.size() == whole.sizes.size() &&
                box.overlap(whole) == box,
            "a rank's part of ", name, " lies outside it");
  }
}

// State stays with the rows that a rank holds alone. The layout deals the rest.
void follow_holdings(std::span<const Holding> holdings, std::span<const Parameter> parameters,
                     std::vector<TensorRows>& tensors, PlanOptions& options) {
  require(holdings.size() == parameters.size(), "there must be a holding for each parameter");
  for (int index = 0; index < std::ssize(tensors); ++index) {
    const Holding& holding = holdings[index];
    TensorRows& tensor = tensors[index];
    if (!tensor.trainable) {
      tensor.rows = 0;
      continue;
    }
    check_holding(holding, parameters[index], options.world_size);
    if (holding.type == at::kFloat) --tensor.state_floats;
    if (holding.is_partition()) options.fixed_rows[index] = holding.rows_in_place(tensor.cols);
  }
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
    const bool is_averaged = trainable && settings.average_decay;
    tensors.push_back({p.rows, p.cols, p.matrix_rows,
                       1 + (trainable ? moments : 0) + (is_averaged ? 1 : 0), trainable,
                       is_averaged});
  }
  PlanOptions options = plan_options(settings, world_size);
  for (const auto& [tensor, counts] : settings.fixed_rows)
    options.fixed_rows[tensor] = in_rank_order(counts);
  if (!settings.holdings.empty()) follow_holdings(settings.holdings, parameters, tensors, options);
  shards = plan_shards(std::move(tensors), options);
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
