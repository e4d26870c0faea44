#include "core/optim/checks.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/base/require.h"

namespace muond {
namespace {

constexpr int kMostNsSteps = 99;

// Each is written so that NaN fails it.
void at_least(const char* name, double value, double least) {
  require(value >= least && std::isfinite(value), name, " must be at least ", least, ", not ",
          value);
}
void above_zero(const char* name, double value) {
  require(value > 0 && std::isfinite(value), name, " must be above 0, not ", value);
}
void up_to(const char* name, double value, double most) {
  require(value >= 0 && value <= most, name, " must be at least 0 and at most ", most, ", not ",
          value);
}
void below_one(const char* name, double value) {
  require(value >= 0 && value < 1, name, " must be at least 0 and below 1, not ", value);
}

void check_muon(const MuonSettings& muon) {
  at_least("muon.weight_decay", muon.weight_decay, 0);
  below_one("muon.momentum", muon.momentum);
  up_to("muon.dampening", muon.dampening, 1);
  at_least("muon.rms_coefficient", muon.rms_coefficient, 0);
  up_to("muon.ns_steps", muon.ns_steps, kMostNsSteps);
  up_to("the count of muon.ns_triples", static_cast<double>(muon.ns_triples.size()), kMostNsSteps);
  require(muon.ns_schedule != NsSchedule::kCustom || !muon.ns_triples.empty(),
          "custom Newton-Schulz coefficients need muon.ns_triples");
  for (const auto& [a, b, c] : muon.ns_triples)
    require(std::isfinite(a + b + c), "muon.ns_triples must be finite");
  above_zero("muon.eps", muon.eps);
  if (muon.normuon_beta2) below_one("muon.normuon_beta2", *muon.normuon_beta2);
  if (!muon.momentum_warmup) return;
  below_one("muon.momentum_warmup.from", muon.momentum_warmup->from);
  at_least("muon.momentum_warmup.steps", static_cast<double>(muon.momentum_warmup->steps), 1);
}

void check_rule(const RouteRule& rule, bool use_muon) {
  const std::string name = "the rule for " + rule.match;
  const auto views = std::ranges::count(
      std::array{!rule.split.empty(), rule.heads.has_value(), rule.view.has_value()}, true);
  require(views <= 1, name, " takes only one of split, heads and view");
  const auto goes_to = [&](Route route) { return !rule.keeps_route && rule.to == route; };
  require(views == 0 || goes_to(Route::kMuon), name,
          ": split, heads and view go with the Muon route");
  require(use_muon || !goes_to(Route::kMuon), name, ": the Muon route needs use_muon");
  at_least((name + ": lr_scale").c_str(), rule.lr_scale.value_or(1), 0);
  at_least((name + ": weight_decay").c_str(), rule.weight_decay.value_or(0), 0);
  require(!goes_to(Route::kFrozen) || !(rule.lr_scale || rule.weight_decay), name,
          ": a frozen parameter takes no lr_scale or weight_decay");
  require(!goes_to(Route::kAdam) || !rule.weight_decay, name,
          ": the adam route has no decay; send it to adamw");
  require(rule.view != StackView::kLeaveToAdamw, name, ": view is slice or flat");
  require(rule.heads.value_or(1) >= 1, name, ": heads must be at least 1, not ",
          rule.heads.value_or(1));
  for (const std::int64_t rows : rule.split)
    require(rows >= 1, name, ": each part of split must be at least 1, not ", rows);
}

}  // namespace

void check_settings(const OptimizerSettings& settings, const RoutingSettings& routing) {
  require(routing.dialect == settings.dialect, "the settings and the routing differ in dialect");
  if (routing.use_muon) check_muon(settings.muon);
  below_one("adam.beta1", settings.adam.beta1);
  below_one("adam.beta2", settings.adam.beta2);
  at_least("adam.eps", settings.adam.eps, 0);
  at_least("adam.weight_decay", settings.adam.weight_decay, 0);
  at_least("max_grad_norm", settings.max_grad_norm, 0);
  for (const RouteRule& rule : routing.rules) check_rule(rule, routing.use_muon);
}

void check_specs(const std::vector<ParameterSpec>& specs) {
  require(!specs.empty(), "there are no parameters");
  std::set<std::string_view> names;
  for (const ParameterSpec& spec : specs) {
    require(names.insert(spec.name).second, "two parameters are named ", spec.name);
    for (const std::int64_t rows : spec.blocks)
      require(rows >= 1, "each of the blocks of ", spec.name, " must be at least 1, not ", rows);
  }
}

void check_schedule(const LrSchedule& s) {
  using Type = LrSchedule::Type;
  at_least("peak_lr", s.peak_lr, 0);
  at_least("final_lr", s.final_lr, 0);
  require(s.final_lr <= s.peak_lr || s.peak_lr == 0, "final_lr is above peak_lr");
  at_least("warmup_steps", static_cast<double>(s.warmup_steps), 0);
  up_to("warmup_start_factor", s.warmup_start_factor, 1);
  up_to("count_from", s.count_from, 1);
  if (s.type == Type::kConstant) {
    require(s.final_lr == 0, "a constant schedule never decays, so it takes no final_lr");
    return;
  }
  at_least("total_steps", static_cast<double>(s.total_steps), 1);
  require(s.count_from == 1 || s.warmup_steps < s.total_steps,
          "warmup_steps must be below total_steps");
  if (s.type == Type::kExp) {
    at_least("decay_steps", static_cast<double>(s.decay_steps), 1);
    if (s.decay_rate) above_zero("decay_rate", *s.decay_rate);
  } else if (s.type == Type::kWsd) {
    above_zero("decay_phase_ratio", s.decay_phase_ratio);
    up_to("decay_phase_ratio", s.decay_phase_ratio, 1);
    require(s.final_lr > 0 || s.decay_type != LrSchedule::Decay::kInverseLinear,
            "an inverse linear decay cannot reach 0; give final_lr a value");
  }
}

void check_rate(const char* name, double rate) { at_least(name, rate, 0); }

}  // namespace muond
