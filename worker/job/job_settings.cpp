#include "worker/job/job_settings.h"

#include <algorithm>

#include "common/formats/experiment.h"
#include "common/formats/model_kind.h"
#include "worker/job/job_workload.h"

namespace muond {
namespace {

LrSchedule schedule_of(const v1::Schedule& from, double lr, double divisor, std::int64_t steps) {
  LrSchedule to;
  to.type = parse_word<LrSchedule::Type>(from.type());
  to.peak_lr = lr / divisor;
  to.final_lr = from.final_lr() / divisor;
  to.total_steps = steps;
  to.warmup_steps = from.warmup_steps();
  to.warmup_start_factor = from.warmup_start_factor();
  to.count_from = from.count_from();
  to.decay_steps = from.decay_steps();
  if (from.has_decay_rate()) to.decay_rate = from.decay_rate();
  to.smooth = from.smooth();
  to.decay_phase_ratio = from.decay_phase_ratio();
  if (from.has_decay_phase_steps()) {
    // The schedule rounds down, so the half step makes it come out exactly.
    const double phase = static_cast<double>(from.decay_phase_steps()) + 0.5;
    to.decay_phase_ratio = std::min(1.0, phase / static_cast<double>(steps));
  }
  to.decay_type = parse_word<LrSchedule::Decay>(from.decay_type());
  if (const v1::Ramp& ramp = from.ramp(); ramp.has_after_step())
    to.ramp = {ramp.steps(), ramp.after_step(), ramp.from_lr()};
  return to;
}

}  // namespace

Schedules schedules_of(const v1::Job& job) {
  const v1::Training& training = job.training();
  Schedules schedules{std::nullopt, schedule_of(training.adamw().schedule(), training.adamw().lr(),
                                                adamw_divisor(training), training.steps())};
  if (training.has_muon()) {
    schedules.muon =
        schedule_of(training.muon().schedule(), training.muon().lr(), 1, training.steps());
  }
  return schedules;
}

Lanes lanes_of(const v1::Job& job) {
  if (!job.has_data()) return {};
  return {job.training().lanes(), job.training().batch_size() / job.training().micro_batch_size()};
}

ExpertPlaces expert_places(const v1::Job& job, const Workload& workload, int ranks) {
  return {workload.experts(), std::max(1, job.resources().expert_ranks()), ranks};
}

SessionSettings session_settings(const v1::Job& job, const Workload& workload,
                                 const v1::Placement& placement, int ranks, NsHardware hardware) {
  const v1::Resources& resources = job.resources();
  SessionSettings settings{optimizer_settings(job), hardware,
                           resources.layout() == "rows" ? ShardLayout::kRows : ShardLayout::kOwner};
  MemoryLayout& memory = settings.memory;
  if (resources.weights() == "sharded") memory.weights = Copies::kOne;
  if (resources.weights() == "sharded_per_host") memory.weights = Copies::kOnEachHost;
  memory.lends_weights = kind_of(job.model()).is_built_in;
  memory.state_on_host = job.training().optimizer_cpu_offload();
  const std::string& scope = placement.partial_sums();
  if (scope == "all") memory.partial_sums = SumScope::kAll;
  if (scope == "host") memory.partial_sums = SumScope::kHost;
  memory.hosts.assign(placement.ranks_by_host().begin(), placement.ranks_by_host().end());
  memory.experts = expert_places(job, workload, ranks);

  if (job.training().has_ema()) settings.average_decay = job.training().ema().decay();
  settings.lanes = lanes_of(job).count;
  if (job.training().reduce_precision() == "bf16") settings.reduce_type = at::kBFloat16;
  settings.mirrors_symmetric_results = !has_plain_kernels(job);
  settings.stages = workload.stages();
  return settings;
}

}  // namespace muond
