#include "server/job/resolve_optimizer.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>

#include "common/formats/optimizer_keys.h"
#include "core/optim/record.h"
#include "core/optim/words.h"
#include "muond/presets.h"
#include "server/schema/binder.h"

namespace muond {
namespace {

using google::protobuf::Value;

constexpr int kMostNsSteps = 99;

Preset preset_of(const v1::Muon& muon) { return preset(parse_word<Dialect>(muon.preset())); }

bool is_triple(const Value& value) {
  return value.list_value().values_size() == 3 &&
         std::ranges::all_of(value.list_value().values(), &Value::has_number_value);
}

// The schedule's own number of steps. It has none if it repeats one triple `ns_steps` times.
std::optional<int> schedule_length(const Value& coefficients, const Origins& origins) {
  static const std::map<std::string, int> named{
      {"you", 5}, {"polar_express", 5}, {"two_stage", 10}};
  if (coefficients.string_value() == "jordan" || is_triple(coefficients)) return std::nullopt;
  if (named.contains(coefficients.string_value())) return named.at(coefficients.string_value());
  const auto& steps = coefficients.list_value().values();
  if (steps.empty() || steps.size() > kMostNsSteps || !std::ranges::all_of(steps, is_triple)) {
    origins.refuse("training.muon.ns_coefficients",
                   "takes jordan, you, polar_express, two_stage, three numbers [a, b, c], or a "
                   "list of up to {} such triples",
                   kMostNsSteps);
  }
  return steps.size();
}

void resolve_schedule(v1::Schedule& schedule, double lr, std::int64_t steps, const std::string& key,
                      const Origins& origins) {
  if (schedule.has_warmup_ratio()) {
    if (schedule.warmup_steps() > 0) {
      origins.refuse(key + ".warmup_ratio", "stands beside warmup_steps; keep one");
    }
    schedule.set_warmup_steps(
        static_cast<std::int64_t>(schedule.warmup_ratio() * static_cast<double>(steps)));
    schedule.clear_warmup_ratio();
  }
  if (schedule.count_from() == 0 && schedule.warmup_steps() >= steps) {
    origins.refuse(key + ".warmup_steps", "{} must be below training.steps ({})",
                   schedule.warmup_steps(), steps);
  }
  if (schedule.type() == "constant" && schedule.final_lr() > 0) {
    origins.refuse(key + ".final_lr", "a constant schedule never decays; add `type: cosine`");
  }
  if (schedule.final_lr() > lr && lr > 0) {
    origins.refuse(key + ".final_lr", "{} is above the peak rate, {}", schedule.final_lr(), lr);
  }
  if (schedule.type() != "wsd") return;
  if (schedule.has_decay_phase_steps() &&
      schedule.decay_phase_steps() > steps - schedule.warmup_steps()) {
    origins.refuse(key + ".decay_phase_steps", "{} is more than the {} steps after warm-up",
                   schedule.decay_phase_steps(), steps - schedule.warmup_steps());
  }
  if (!schedule.has_decay_type()) {
    schedule.set_decay_type(schedule.final_lr() > 0 ? "inverse_linear" : "linear");
  }
  if (schedule.decay_type() == "inverse_linear" && schedule.final_lr() == 0) {
    origins.refuse(key + ".decay_type", "inverse_linear cannot reach 0; give final_lr a value");
  }
}

void resolve_muon(v1::Muon& muon, std::int64_t steps, const Origins& origins) {
  if (muon.lr_adjust() > 0 && !muon.has_adjust_lr_fn()) muon.set_adjust_lr_fn("original");
  // The user's own coefficients turn Gram off, or the preset's Gram schedule would silently replace
  // them on most matrices.
  if (muon.has_ns_coefficients() && muon.ns_coefficients().string_value() != "two_stage" &&
      !muon.has_enable_gram()) {
    muon.set_enable_gram(false);
  }
  if (muon.has_fraction() && muon.fraction() < 1 && !muon.has_nesterov()) muon.set_nesterov(false);
  if (muon.hyperball() && !muon.has_weight_decay()) muon.set_weight_decay(0);
  fill_defaults(muon, "training.muon", std::string(muon.preset()), origins);

  const std::optional<int> length = schedule_length(muon.ns_coefficients(), origins);
  if (length && muon.has_ns_steps() && muon.ns_steps() != *length) {
    origins.refuse("training.muon.ns_steps",
                   "is {}, but these ns_coefficients have {} steps; remove it, or use "
                   "`ns_coefficients: jordan`",
                   muon.ns_steps(), *length);
  }
  if (!muon.has_ns_steps())
    muon.set_ns_steps(length.value_or(preset_of(muon).settings.muon.ns_steps));
  resolve_schedule(*muon.mutable_schedule(), muon.lr(), steps, "training.muon.schedule", origins);
}

void follow_muon(const v1::Muon& muon, v1::AdamW& adamw) {
  if (!adamw.has_lr()) adamw.set_lr(muon.lr());
  if (!adamw.has_weight_decay()) adamw.set_weight_decay(muon.weight_decay());
  if (adamw.has_schedule()) return;
  *adamw.mutable_schedule() = muon.schedule();
  if (muon.lr() > 0) {
    adamw.mutable_schedule()->set_final_lr(muon.schedule().final_lr() * (adamw.lr() / muon.lr()));
  }
}

void check_conflicts(const v1::Training& training, const Origins& origins) {
  v1::Job job;
  *job.mutable_training() = training;
  if (const auto conflict = conflict_in(optimizer_settings(job)))
    origins.refuse("training." + conflict->first, "{}", conflict->second);
  for (int index = 0; const v1::Route& route : training.routes()) {
    const std::string key = fmt::format("training.routes[{}]", index++);
    if (const auto conflict = conflict_in(route_rule(route), training.has_muon()))
      origins.refuse(key, "{}", *conflict);
  }
}

}  // namespace

void keep_one_decay_length(v1::Training& training) {
  if (training.muon().schedule().has_decay_phase_steps())
    training.mutable_muon()->mutable_schedule()->clear_decay_phase_ratio();
  if (training.adamw().schedule().has_decay_phase_steps())
    training.mutable_adamw()->mutable_schedule()->clear_decay_phase_ratio();
}

void resolve_optimizer(v1::Training& training, const Origins& origins) {
  for (const auto& [key, schedule] :
       {std::pair{"training.muon.schedule.decay_phase_steps", &training.muon().schedule()},
        std::pair{"training.adamw.schedule.decay_phase_steps", &training.adamw().schedule()}}) {
    if (schedule->has_decay_phase_steps() && schedule->has_decay_phase_ratio())
      origins.refuse(key, "stands beside decay_phase_ratio; keep one");
  }
  if (training.has_muon() && !training.has_optimizer()) {
    origins.refuse("training.muon",
                   "is given, but training.optimizer is not, and its default is adamw; add "
                   "`optimizer: muon` under `training`");
  }
  if (training.optimizer() == "muon") {
    resolve_muon(*training.mutable_muon(), training.steps(), origins);
  } else {
    training.clear_muon();
  }
  if (preset_of(training.muon()).adamw_follows_muon)
    follow_muon(training.muon(), *training.mutable_adamw());
  fill_defaults(training, "training", std::string(training.muon().preset()), origins);
  resolve_schedule(*training.mutable_adamw()->mutable_schedule(), training.adamw().lr(),
                   training.steps(), "training.adamw.schedule", origins);
  check_conflicts(training, origins);
}

}  // namespace muond
