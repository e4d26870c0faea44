#pragma once

#include "core/optim/optimizer_step.h"
#include "core/sharding/gradient_reducer.h"
#include "core/sharding/teams.h"
#include "core/sharding/trainer_layout.h"
#include "core/sharding/weight_publisher.h"

namespace muond {

// Where things are kept. None of it changes a result.
struct MemoryLayout {
  [[nodiscard]] bool has_sharded_weights() const { return weights != Copies::kOnEachRank; }
  [[nodiscard]] bool has_masters_in_weights(at::ScalarType weight_type) const {
    return lends_weights && weight_type == at::kFloat && !has_sharded_weights() && !state_on_host;
  }

  Copies weights = Copies::kOnEachRank;
  // With weights on a GPU: masters and moments lie in pinned host memory, which its kernels reach.
  bool state_on_host = false;
  // Nothing but the session writes the weights, so where they are whole and FP32 on the state's
  // device, they can be the masters too.
  bool lends_weights = false;
  SumScope partial_sums = SumScope::kRank;
  // Each host's rank count. Empty for one host.
  std::vector<int> hosts;
  // Only in a Session. A result depends on which parameters are experts, but not on their places.
  ExpertPlaces experts;
};

struct SessionSettings {
  OptimizerSettings optimizer;
  // What `ns_precision: auto` and the size of batches are chosen for.
  NsHardware hardware = NsHardware::kCpuFp32;
  ShardLayout layout = ShardLayout::kOwner;
  MemoryLayout memory;
  // See NsMethod::mirrors.
  bool mirrors_symmetric_results = true;
  // Each replaces the plan's own choice. PlanOptions gives their meanings; rows are counts by rank.
  std::map<int, std::vector<std::int64_t>> fixed_rows;
  std::optional<std::int64_t> batch_elements;
  std::optional<std::int64_t> buffer_elements;
  // By parameter, if the weights and the state are another trainer's. Frozen ones then have no
  // rows.
  std::vector<TrainerLayout> trainer_layouts;
  // See PlanOptions. Only in a TrainerSession.
  int replicas = 1;
  // Keeps an average of the masters, which after each step keeps this share. Only in a Session.
  std::optional<double> average_decay;
  // A step's lanes, by default one for each rank, and the type of their sums.
  std::optional<int> lanes;
  at::ScalarType reduce_type = at::kFloat;
  // For a model that works stage by stage: the parameters that each stage reads.
  std::vector<std::vector<int>> stages;
};

// What one rank's part of a session takes, leaving out the model's own weights and gradients.
struct RankCost {
  std::int64_t state_bytes = 0;
  // On the weights' device: at all times, and in addition during the update.
  std::int64_t lasting_bytes = 0;
  std::int64_t update_bytes = 0;
  GradientReducer::Bytes gradients;
  // In a step: all that it sends, and its traffic with other hosts.
  std::int64_t sent_bytes = 0;
  std::int64_t sent_away_bytes = 0;
  std::int64_t received_from_away_bytes = 0;
  std::int64_t matrices = 0;
  double newton_schulz_flops = 0;
};

// All that a session decides before it allocates anything: who holds which rows, and how sums
// travel.
struct SessionPlan {
  SessionPlan(std::vector<Parameter> routed, SessionSettings given, int world_size);

  // By rank. With `measures`, some steps are measured. `traffic` has the model's own transfers.
  [[nodiscard]] std::vector<RankCost> costs(at::ScalarType weight_type, bool measures,
                                            Traffic traffic) const;

  // Whether the update's transfers go on beside its arithmetic. Between the CPU ranks of one host,
  // they are copies that would only take turns with it.
  [[nodiscard]] bool overlaps_update() const;
  [[nodiscard]] OptimizerStep::Options step_options() const;

  SessionSettings settings;
  std::vector<Parameter> parameters;
  // By stage: the parameters that no earlier stage reads.
  std::vector<std::vector<int>> first_read;
  std::vector<Team> teams;
  ShardPlan shards;
  // Of the team of all ranks.
  Reduction reduction;
};

}  // namespace muond
