#include "core/optim/record.h"

#include "core/optim/words.h"

namespace muond {
namespace {

using Numbers = std::vector<double>;

// Each calls `visit(key, field)` for the settings that are one plain field.

void each_setting(auto& settings, auto visit) {
  auto& muon = settings.muon;
  visit("max_grad_norm", settings.max_grad_norm);
  visit("muon.preset", settings.dialect);
  visit("muon.weight_decay", muon.weight_decay);
  visit("muon.momentum", muon.momentum);
  visit("muon.nesterov", muon.nesterov);
  visit("muon.dampening", muon.dampening);
  visit("muon.adjust_lr_fn", muon.scale_rule);
  visit("muon.lr_adjust_coeff", muon.rms_coefficient);
  visit("muon.ns_steps", muon.ns_steps);
  visit("muon.ns_precision", muon.ns_precision);
  visit("muon.eps", muon.eps);
  visit("muon.enable_gram", muon.enable_gram);
  visit("muon.magma", muon.magma);
  visit("muon.normuon_beta2", muon.normuon_beta2);
  visit("muon.normuon_side", muon.normuon_side);
  visit("muon.fraction", muon.fraction);
  visit("muon.hyperball", muon.hyperball);
  visit("muon.cautious_weight_decay", settings.cautious_weight_decay);
  visit("adamw.eps", settings.adam.eps);
  visit("adamw.weight_decay", settings.adam.weight_decay);
}

void each_warmup_setting(auto& warmup, auto visit) {
  visit("muon.momentum_warmup.from", warmup.from);
  visit("muon.momentum_warmup.steps", warmup.steps);
}

void each_rule_setting(auto& rule, auto visit) {
  visit("match", rule.match);
  visit("to", rule.to);
  visit("split", rule.split);
  visit("heads", rule.heads);
  visit("view", rule.view);
  visit("lr_scale", rule.lr_scale);
  visit("weight_decay", rule.weight_decay);
  visit("axes.stack", rule.axes.stack);
  visit("axes.outputs", rule.axes.outputs);
}

template <typename Field>
void read(const Setting& setting, Field& field) {
  if constexpr (std::is_enum_v<Field>) {
    field = parse_word<Field>(std::get<std::string>(setting));
  } else if constexpr (std::is_same_v<Field, bool> || std::is_same_v<Field, std::string>) {
    field = std::get<Field>(setting);
  } else if constexpr (std::is_arithmetic_v<Field>) {
    field = static_cast<Field>(std::get<double>(setting));
  } else if constexpr (requires { field.has_value(); }) {
    read(setting, field.emplace());
  } else {
    for (const double number : std::get<Numbers>(setting)) read(number, field.emplace_back());
  }
}

template <typename Field>
void write(Record& record, const char* key, const Field& field) {
  if constexpr (std::is_enum_v<Field>) {
    record[key] = word_of(field);
  } else if constexpr (std::is_same_v<Field, bool> || std::is_same_v<Field, std::string>) {
    record[key] = field;
  } else if constexpr (std::is_arithmetic_v<Field>) {
    record[key] = static_cast<double>(field);
  } else if constexpr (requires { field.has_value(); }) {
    if (field) write(record, key, *field);
  } else {
    record[key] = Numbers(field.begin(), field.end());
  }
}

auto reader_of(const Record& record) {
  return [&record](const char* key, auto& field) {
    if (const auto found = record.find(key); found != record.end()) read(found->second, field);
  };
}

auto writer_of(Record& record) {
  return [&record](const char* key, const auto& field) { write(record, key, field); };
}

// A schedule's name, one triple for all steps, or a triple for each.
void read_coefficients(const Setting& setting, MuonSettings& muon) {
  const auto* numbers = std::get_if<Numbers>(&setting);
  if (numbers == nullptr) return read(setting, muon.ns_schedule);
  muon.ns_schedule = NsSchedule::kCustom;
  for (std::size_t step = 0; std::cmp_less(step, muon.ns_steps); ++step) {
    const auto triple = numbers->begin() + static_cast<std::ptrdiff_t>(3 * step % numbers->size());
    muon.ns_triples.push_back({triple[0], triple[1], triple[2]});
  }
}

Setting coefficients_of(const MuonSettings& muon) {
  if (muon.ns_schedule != NsSchedule::kCustom) return word_of(muon.ns_schedule);
  Numbers numbers;
  for (const NsTriple& triple : muon.ns_triples)
    numbers.insert(numbers.end(), triple.begin(), triple.end());
  return numbers;
}

}  // namespace

OptimizerSettings optimizer_settings(const Record& record) {
  OptimizerSettings settings;
  each_setting(settings, reader_of(record));
  if (record.contains("muon.momentum_warmup.steps"))
    each_warmup_setting(settings.muon.momentum_warmup.emplace(), reader_of(record));
  if (const auto found = record.find("muon.ns_coefficients"); found != record.end())
    read_coefficients(found->second, settings.muon);
  const auto& betas = std::get<Numbers>(record.at("adamw.betas"));
  settings.adam.beta1 = betas.at(0);
  settings.adam.beta2 = betas.at(1);
  return settings;
}

RoutingSettings routing_settings(const Record& record) {
  RoutingSettings routing{.use_muon = record.contains("muon.preset")};
  reader_of(record)("muon.preset", routing.dialect);
  reader_of(record)("muon.muon_mode", routing.muon_mode);
  reader_of(record)("muon.per_head", routing.per_head);
  return routing;
}

RouteRule route_rule(const Record& record) {
  RouteRule rule{.to = std::nullopt};
  each_rule_setting(rule, reader_of(record));
  return rule;
}

Record record_of(const OptimizerSettings& settings, const RoutingSettings& routing) {
  Record record{{"muon.ns_coefficients", coefficients_of(settings.muon)},
                {"adamw.betas", Numbers{settings.adam.beta1, settings.adam.beta2}}};
  each_setting(settings, writer_of(record));
  if (settings.muon.momentum_warmup)
    each_warmup_setting(*settings.muon.momentum_warmup, writer_of(record));
  write(record, "muon.muon_mode", routing.muon_mode);
  write(record, "muon.per_head", routing.per_head);
  return record;
}

Record record_of(const RouteRule& rule) {
  Record record;
  each_rule_setting(rule, writer_of(record));
  return record;
}

std::optional<std::pair<std::string, std::string>> conflict_in(const OptimizerSettings& settings) {
  const MuonSettings& muon = settings.muon;
  const bool is_longer = muon.normuon_side == NormuonSide::kLonger;
  if (muon.fraction < 1 && muon.nesterov)
    return {{"muon.nesterov", "cannot go with a fraction below 1, whose lines are the momentum's"}};
  if (is_longer && !muon.normuon_beta2) return {{"muon.normuon_side", "needs normuon_beta2"}};
  if (is_longer && muon.fraction < 1)
    return {
        {"muon.normuon_side", "must be rows with a fraction below 1, since Dion3 chooses rows"}};
  if (muon.hyperball && settings.cautious_weight_decay)
    return {{"muon.hyperball", "cannot go with cautious_weight_decay"}};
  return std::nullopt;
}

std::optional<std::string> conflict_in(const RouteRule& rule, bool use_muon) {
  const bool has_axes = !rule.axes.outputs.empty();
  const auto cuts = std::ranges::count(
      std::array{!rule.split.empty(), rule.heads.has_value(), rule.view.has_value()}, true);
  const bool is_tuned = rule.lr_scale || rule.weight_decay;
  if (!rule.to && (cuts > 0 || has_axes || !is_tuned))
    return "`to` is missing. The route: muon, adamw, adam or frozen.";
  if (rule.to == Route::kFrozen && is_tuned)
    return "a frozen parameter takes no lr_scale or weight_decay";
  if (rule.to == Route::kAdam && rule.weight_decay)
    return "the adam route has no decay; send it to adamw";
  if (cuts > 1) return "takes only one of split, heads and view";
  if (has_axes && rule.view) return "takes only one of axes and view";
  if (rule.view == StackView::kLeaveToAdamw) return "view is slice or flat";
  if (!has_axes && !rule.axes.stack.empty()) return "axes needs its outputs";
  if ((cuts > 0 || has_axes) && rule.to != Route::kMuon)
    return "split, heads, view and axes go with `to: muon`, not with " + word_of(*rule.to);
  if (rule.to == Route::kMuon && !use_muon) return "`to: muon` needs `training.optimizer: muon`";
  return std::nullopt;
}

}  // namespace muond
