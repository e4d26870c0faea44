#include "worker/train/rank_plans.h"

#include <fmt/format.h>

#include <set>

#include "worker/job/job_settings.h"
#include "worker/job/job_workload.h"

namespace muond {
namespace {

void add_ranks(v1::Plan& plan, const SessionPlan& session, const Workload& workload) {
  const v1::Job& job = plan.job();
  const bool on_gpu = session.settings.hardware == NsHardware::kGpu;
  const bool measures = job.training().stats_every() > 0;
  const LaneSchedule& schedule = session.reduction.schedule;
  const int micro_batches = lanes_of(job).micro_batches;
  const int group = session.settings.memory.experts.group_ranks();
  // By place in a group.
  std::vector<LaneRunner::Bytes> wholes;
  wholes.reserve(group);
  for (int place = 0; place < group; ++place)
    wholes.push_back(
        LaneRunner::bytes(workload, session, place, micro_batches, weight_type_of(job), measures));
  const ShardPlan& shards = session.shards;
  const ByRank frozen_in_fp32 = shards.by_rank([&](const Piece& piece) {
    const bool is_frozen = !shards.tensors[piece.tensor].trainable;
    return is_frozen && weight_type_of(job) != at::kFloat ? shards.elements(piece) * kFloatBytes
                                                          : 0;
  });
  const ByRank written_frozen = shards.by_rank([&](const Piece& piece) {
    const bool is_frozen = !shards.tensors[piece.tensor].trainable;
    return is_frozen && workload.has_after_step() ? shards.elements(piece) * kFloatBytes : 0;
  });
  const Traffic tokens = LaneRunner::traffic(workload, session, micro_batches, weight_type_of(job));
  for (int rank = 0; RankCost cost : session.costs(weight_type_of(job), measures, tokens)) {
    const LaneRunner::Bytes& whole = wholes[rank % group];
    // A rank's experts work whenever its group does.
    const bool works = schedule.count_of(rank - rank % group) > 0;
    const std::int64_t snapshot = cost.state_bytes + written_frozen[rank] +
                                  (workload.starts_in_bf16() ? frozen_in_fp32[rank] : 0);
    // Frozen weights that BF16 would round have masters after all.
    if (!workload.starts_in_bf16()) {
      cost.state_bytes += frozen_in_fp32[rank];
      cost.lasting_bytes += frozen_in_fp32[rank];
    }
    v1::RankPlan& row = *plan.add_ranks();
    row.set_rank(rank);
    row.set_host(shards.hosts.of(rank));
    row.set_lanes(schedule.count_of(rank++));
    row.set_state_bytes(cost.state_bytes);
    row.set_matrices(cost.matrices);
    row.set_newton_schulz_flops(cost.newton_schulz_flops);
    row.set_sent_bytes(cost.sent_bytes);
    row.set_sent_between_hosts_bytes(cost.sent_away_bytes);
    row.set_received_between_hosts_bytes(cost.received_from_away_bytes);

    // A rank's only lane is itself the sum that it keeps.
    const auto [kept, arriving, result] = cost.gradients;
    const bool is_kept = schedule.keeper() == SumScope::kRank && row.lanes() == 1;
    const std::int64_t gradients =
        is_kept ? std::max(kept, whole.gradients) : kept + (works ? whole.gradients : 0);
    const std::int64_t passes = std::max(gradients, result) + arriving + (works ? whole.pass : 0);
    const std::int64_t tensors =
        cost.lasting_bytes + whole.weights + std::max(passes, result + cost.update_bytes);
    // A GPU's allocator holds about a tenth more than its tensors take. A save's snapshot is on the
    // host, where it lives beside the next step.
    row.set_memory_bytes(tensors + (on_gpu ? tensors / 10 : snapshot));
  }
}

// The choices of `resources.partial_sums`, from the least traffic to the least memory. Sharded
// weights are chosen to save memory, so a rank keeps no whole gradient beside them.
std::vector<std::string> scopes_to_try(const v1::Job& job, const v1::Placement& placement) {
  const v1::Resources& resources = job.resources();
  if (resources.has_partial_sums()) return {resources.partial_sums()};
  std::vector<std::string> scopes;
  const bool has_rounds = lanes_of(job).count > resources.ranks() && resources.ranks() > 1;
  // A GPU of unknown size may have no room for more gradients.
  const bool is_wary = has_rounds && placement.memory_bytes() == 0 && resources.device() == "cuda";
  if (resources.weights() == "replicated" && !is_wary) scopes.emplace_back("rank");
  const bool may_fit = placement.memory_bytes() > 0 || resources.weights() != "sharded";
  if (resources.weights() == "sharded_per_host" ||
      (has_rounds && may_fit && placement.ranks_by_host_size() > 1))
    scopes.emplace_back("host");
  if (has_rounds || scopes.empty()) scopes.emplace_back("all");
  return scopes;
}

// The most on any rank. With several hosts only the traffic between them counts.
struct Needs {
  explicit Needs(const v1::Plan& plan) {
    const bool has_hosts = plan.placement().ranks_by_host_size() > 1;
    for (const v1::RankPlan& rank : plan.ranks()) {
      memory = std::max(memory, static_cast<double>(rank.memory_bytes()));
      traffic = std::max(traffic, static_cast<double>(has_hosts ? rank.sent_between_hosts_bytes()
                                                                : rank.sent_bytes()));
    }
  }

  double memory = 0;
  double traffic = 0;
};

}  // namespace

SessionPlan choose_session(v1::Plan& plan, const Workload& workload,
                           const std::vector<Parameter>& parameters, NsHardware hardware) {
  v1::Placement& placement = *plan.mutable_placement();
  const std::vector<std::string> scopes = scopes_to_try(plan.job(), placement);
  for (auto scope = scopes.begin();; ++scope) {
    placement.set_partial_sums(*scope);
    const int ranks = plan.job().resources().ranks();
    SessionPlan session(parameters,
                        session_settings(plan.job(), workload, placement, ranks, hardware), ranks);
    plan.clear_ranks();
    add_ranks(plan, session, workload);
    const auto fits = [&](const v1::RankPlan& rank) {
      return placement.memory_bytes() == 0 || rank.memory_bytes() <= placement.memory_bytes();
    };
    if (scope + 1 == scopes.end() || std::ranges::all_of(plan.ranks(), fits)) return session;
  }
}

// A group is tried at its largest, and at the largest that stays within a host. It helps if it
// saves a quarter of the memory or of the traffic at little cost in the other, or makes the job
// fit.
std::string suggest_expert_ranks(const v1::Plan& plan, const Workload& workload,
                                 const SessionPlan& session) {
  const v1::Job& job = plan.job();
  const int experts = session.settings.memory.experts.count();
  if (experts == 0 || job.resources().has_expert_ranks() || job.model().lora().dropout() > 0)
    return {};
  const int ranks = job.resources().ranks();
  std::set<int> sizes;
  for (const int most : {ranks, session.shards.hosts.end(0)})
    sizes.insert(ExpertPlaces(workload.experts(), std::min(most, experts), ranks).group_ranks());
  sizes.erase(1);

  const Needs now(plan);
  const auto room = static_cast<double>(plan.placement().memory_bytes());
  std::string words;
  double least = INFINITY;
  for (const int size : sizes) {
    v1::Plan other = plan;
    other.mutable_job()->mutable_resources()->set_expert_ranks(size);
    std::ignore = choose_session(other, workload, session.parameters, session.settings.hardware);
    const Needs then(other);
    const double memory = then.memory / now.memory;
    const double traffic = then.traffic / now.traffic;
    const bool helps = (std::min(memory, traffic) <= 0.75 && std::max(memory, traffic) <= 1.1) ||
                       (now.memory > room && then.memory <= room);
    if (!helps || memory * traffic >= least) continue;
    least = memory * traffic;
    words = fmt::format(
        "with `resources.expert_ranks: {}`, a rank would need {:.0f}% of this memory and send "
        "{:.0f}% as much{}, with the same bits",
        size, 100 * memory, 100 * traffic,
        session.shards.hosts.count() > 1 ? " between hosts" : "");
  }
  return words;
}

}  // namespace muond
