#include "worker/job/job_settings.h"

#include <algorithm>

#include "common/formats/experiment.h"
#include "worker/job/job_workload.h"

namespace muond {
namespace {

Dialect dialect_of(const v1::Job& job) {
  return parse_word<Dialect>(job.training().muon().preset());
}

NsTriple triple_of(const google::protobuf::ListValue& list) {
  return {list.values(0).number_value(), list.values(1).number_value(),
          list.values(2).number_value()};
}

void read_coefficients(const v1::Muon& from, MuonSettings& to) {
  to.ns_steps = from.ns_steps();
  if (!from.ns_coefficients().has_list_value()) {
    to.ns_schedule = parse_word<NsSchedule>(from.ns_coefficients().string_value());
    return;
  }
  to.ns_schedule = NsSchedule::kCustom;
  const google::protobuf::ListValue& list = from.ns_coefficients().list_value();
  if (!list.values(0).has_list_value()) {
    to.ns_triples.assign(to.ns_steps, triple_of(list));
    return;
  }
  for (const google::protobuf::Value& step : list.values())
    to.ns_triples.push_back(triple_of(step.list_value()));
}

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
  return to;
}

RoutingSettings routing_settings(const v1::Job& job) {
  const v1::Training& training = job.training();
  RoutingSettings settings;
  settings.use_muon = training.has_muon();
  settings.dialect = dialect_of(job);
  if (training.muon().has_muon_mode())
    settings.muon_mode = parse_word<StackView>(training.muon().muon_mode());
  for (const v1::Route& route : training.routes()) {
    RouteRule& rule = settings.rules.emplace_back();
    rule.match = route.match();
    rule.keeps_route = !route.has_to();
    if (route.has_to()) rule.to = parse_word<Route>(route.to());
    if (route.has_lr_scale()) rule.lr_scale = route.lr_scale();
    if (route.has_weight_decay()) rule.weight_decay = route.weight_decay();
    rule.split.assign(route.split().begin(), route.split().end());
    if (route.has_heads()) rule.heads = route.heads();
    if (route.has_view()) rule.view = parse_word<StackView>(route.view());
  }
  return settings;
}

}  // namespace

OptimizerSettings optimizer_settings(const v1::Job& job) {
  const v1::Muon& muon = job.training().muon();
  const v1::AdamW& adamw = job.training().adamw();
  OptimizerSettings settings;
  settings.dialect = dialect_of(job);
  settings.cautious_weight_decay = muon.cautious_weight_decay();
  settings.max_grad_norm = job.training().max_grad_norm();
  settings.adam = {adamw.betas(0), adamw.betas(1), adamw.eps(), adamw.weight_decay()};

  MuonSettings& to = settings.muon;
  to.weight_decay = muon.weight_decay();
  to.momentum = muon.momentum();
  if (muon.has_momentum_warmup())
    to.momentum_warmup = {muon.momentum_warmup().from(), muon.momentum_warmup().steps()};
  to.dampening = muon.dampening();
  to.nesterov = muon.nesterov();
  to.scale_rule = parse_word<ScaleRule>(muon.adjust_lr_fn());
  to.rms_coefficient = muon.lr_adjust_coeff();
  read_coefficients(muon, to);
  to.ns_precision = parse_word<NsPrecision>(muon.ns_precision());
  to.eps = muon.eps();
  to.enable_gram = muon.enable_gram();
  to.magma = muon.magma();
  if (muon.has_normuon_beta2()) to.normuon_beta2 = muon.normuon_beta2();
  return settings;
}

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

SessionSettings session_settings(const v1::Job& job, const Workload& workload,
                                 const v1::Placement& placement, NsHardware hardware) {
  const v1::Resources& resources = job.resources();
  SessionSettings settings{optimizer_settings(job), routing_settings(job), hardware,
                           resources.layout() == "rows" ? ShardLayout::kRows : ShardLayout::kOwner};
  MemoryLayout& memory = settings.memory;
  if (resources.weights() == "sharded") memory.weights = Copies::kOne;
  if (resources.weights() == "sharded_per_host") memory.weights = Copies::kOnEachHost;
  memory.state_on_host = job.training().optimizer_cpu_offload();
  const std::string& scope = placement.partial_sums();
  // A run that an older muond took in has made no choice, and may have no memory to spare.
  if (scope == "all" || scope.empty()) memory.partial_sums = SumScope::kAll;
  if (scope == "host") memory.partial_sums = SumScope::kHost;
  memory.hosts.assign(placement.ranks_by_host().begin(), placement.ranks_by_host().end());

  if (job.training().has_ema()) settings.average_decay = job.training().ema().decay();
  settings.lanes = lanes_of(job).count;
  if (job.training().reduce_precision() == "bf16") settings.reduce_type = at::kBFloat16;
  settings.mirrors_symmetric_results = !has_plain_kernels(job);
  settings.stages = workload.stages();
  return settings;
}

}  // namespace muond
