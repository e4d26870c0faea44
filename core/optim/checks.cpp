#include "core/optim/checks.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/base/require.h"
#include "core/optim/record.h"

namespace muond {
namespace {

struct Range {
  std::string_view key;
  double low;
  bool includes_low;
  double high;
  bool includes_high;
};

constexpr double kAny = HUGE_VAL;
constexpr auto kRanges = std::to_array<Range>({
#include "core/base/join_words.h"
#include "core/optim/key_ranges.inc"
});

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

void check_number(const std::string& name, const Range& range, double value) {
  const bool fits = (range.includes_low ? value >= range.low : value > range.low) &&
                    (range.includes_high ? value <= range.high : value < range.high);
  const std::string most =
      join_words(" and ", range.includes_high ? "at most " : "below ", range.high);
  require(fits, name, " must be ", range.includes_low ? "at least " : "above ", range.low,
          range.high == kAny ? "" : most, ", not ", value);
}

// `block` is the place of the record's keys among those of `training`, and `title` their place in
// a message.
void check_record(const Record& record, const std::string& block, const std::string& title) {
  for (const auto& [key, setting] : record) {
    const auto* range = std::ranges::find(kRanges, block + key, &Range::key);
    std::vector<double> numbers;
    if (const auto* list = std::get_if<std::vector<double>>(&setting)) numbers = *list;
    if (const auto* number = std::get_if<double>(&setting)) numbers = {*number};
    for (const double number : numbers) {
      require(std::isfinite(number), title, key, " must be finite, not ", number);
      if (range != kRanges.end()) check_number(title + key, *range, number);
    }
  }
}

}  // namespace

void check_settings(const OptimizerSettings& settings, const RoutingSettings& routing) {
  require(routing.dialect == settings.dialect, "the settings and the routing differ in dialect");
  Record record = record_of(settings, routing);
  if (settings.muon.ns_schedule == NsSchedule::kCustom) {
    require(!settings.muon.ns_triples.empty(), "custom Newton-Schulz coefficients need ns_triples");
    record["muon.ns_steps"] = static_cast<double>(settings.muon.ns_triples.size());
  }
  std::erase_if(record, [&](const auto& entry) {
    return !routing.use_muon && entry.first.starts_with("muon.");
  });
  check_record(record, "", "");
  if (const auto conflict = conflict_in(settings); conflict && routing.use_muon)
    require(false, conflict->first, " ", conflict->second);
  for (const RouteRule& rule : routing.rules) {
    const std::string title = "the rule for " + rule.match + ": ";
    check_record(record_of(rule), "routes.", title);
    const std::optional<std::string> conflict = conflict_in(rule, routing.use_muon);
    require(!conflict, title, conflict.value_or(""));
  }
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
