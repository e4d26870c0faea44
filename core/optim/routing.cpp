#include "core/optim/routing.h"

#include <c10/util/StringUtil.h>
#include <c10/util/accumulate.h>
#include <fnmatch.h>

#include <algorithm>
#include <cctype>
#include <set>

#include "core/base/join_words.h"
#include "core/base/require.h"
#include "core/optim/conventions.h"
#include "core/optim/matrices.h"

namespace muond {
namespace {

using Shape = std::vector<std::int64_t>;

// One name's route, before it is applied to the shape.
struct Choice {
  RouteRule how;
  std::string reason;
  // The key of the rule that made the choice, or empty.
  std::string key;
};

template <typename... Parts>
[[noreturn]] void refuse(const Choice& choice, const Parts&... parts) {
  throw Error(ErrorKind::kInvalid, join_words(choice.reason, parts...), choice.key);
}

Choice choose(Route route, std::string reason) {
  Choice choice{{}, std::move(reason)};
  choice.how.to = route;
  return choice;
}

Shape without_ones(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

// The last segment of a lower-cased name that is not all digits.
std::string leaf_of(std::string name) {
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  for (std::size_t dot = name.rfind('.'); dot != std::string::npos; dot = name.rfind('.')) {
    const std::string last = name.substr(dot + 1);
    if (last.empty() || last.find_first_not_of("0123456789") != std::string::npos) return last;
    name.resize(dot);
  }
  return name;
}

// DeePMD-kit's rules.
Choice by_name(const std::string& name, const ParameterSpec& spec) {
  const std::string leaf = leaf_of(name);
  if (leaf == "b" || leaf.find("bias") != std::string::npos)
    return choose(Route::kAdam, "named as a bias");
  if (leaf.starts_with("adam_")) return choose(Route::kAdam, "name starts with adam_");
  if (leaf.starts_with("adamw_")) return choose(Route::kAdamw, "name starts with adamw_");
  const std::size_t rank = without_ones(spec.shape).size();
  return choose(rank < 2 ? Route::kAdam : Route::kMuon, join_words("effective rank ", rank));
}

Choice by_role(const ParameterSpec& spec) {
  switch (spec.role) {
    case Role::kHidden:
      return choose(Route::kMuon, "hidden weight");
    case Role::kConvolution:
      return choose(Route::kMuon, "convolution weight");
    case Role::kEmbedding:
      return choose(Route::kAdamw, "embedding");
    case Role::kHead:
      return choose(Route::kAdamw, "output head");
    case Role::kNorm:
      return choose(Route::kAdamw, "norm weight");
    case Role::kBias:
      return choose(Route::kAdamw, "bias");
    case Role::kRouter:
      return choose(Route::kAdamw, "router");
    case Role::kTable:
      return choose(Route::kAdamw, "learned tokens or positions");
    case Role::kScale:
      return choose(Route::kAdamw, "acts element by element");
    case Role::kUndeclared:
      break;
  }
  return spec.shape.size() < 2 ? choose(Route::kAdamw, "fewer than two dimensions")
                               : choose(Route::kMuon, "two or more dimensions");
}

Choice by_default(const std::string& name, const ParameterSpec& spec,
                  const RoutingSettings& settings) {
  if (spec.frozen) return choose(Route::kFrozen, "frozen in the model");
  if (!settings.use_muon) return choose(Route::kAdamw, "training.optimizer is adamw");
  Choice choice = is_routed_by_name(spec, settings) ? by_name(name, spec) : by_role(spec);
  if (choice.how.to == Route::kMuon && settings.muon_mode == StackView::kLeaveToAdamw &&
      is_stack_or_filter(spec, settings)) {
    return choose(Route::kAdamw, "more than two dimensions, and muon_mode is 2d");
  }
  return choice;
}

bool matches(const RouteRule& rule, const std::string& name) {
  return fnmatch(rule.match.c_str(), name.c_str(), 0) == 0;
}

Choice by_rule(const RoutingSettings& settings, const RouteRule& rule) {
  const std::string key = join_words("training.routes[", &rule - settings.rules.data(), "]");
  return {rule, join_words(key, " (\"", rule.match, "\")"), key};
}

// Null if no rule matches.
const RouteRule* first_rule(const std::string& name, const RoutingSettings& settings) {
  const auto found = std::ranges::find_if(
      settings.rules, [&](const RouteRule& rule) { return matches(rule, name); });
  return found == settings.rules.end() ? nullptr : &*found;
}

Choice choose_for(const std::string& name, const ParameterSpec& spec,
                  const RoutingSettings& settings) {
  const RouteRule* rule = first_rule(name, settings);
  if (rule == nullptr) return by_default(name, spec, settings);
  Choice choice = by_rule(settings, *rule);
  if (!rule->to) choice.how.to = by_default(name, spec, settings).how.to;
  return choice;
}

Parameter with_rates(const ParameterSpec& spec, const FullRoute& route, const RouteRule& rule,
                     std::string reason) {
  return {route,
          spec,
          std::move(reason),
          c10::multiply_integers(spec.shape) / route.cols,
          rule.lr_scale.value_or(1),
          rule.weight_decay};
}

Parameter apply(const Choice& choice, const ParameterSpec& spec, const RoutingSettings& settings) {
  const std::int64_t elements = c10::multiply_integers(spec.shape);
  FullRoute route{choice.how.to.value_or(Route::kAdamw),
                  elements == 0 || spec.shape.empty() ? 1 : elements / spec.shape.front()};
  try {
    if (route.route == Route::kMuon) route = as_matrices(spec, choice.how, settings);
  } catch (const Error& error) {
    refuse(choice, error.what());
  }
  return with_rates(spec, route, choice.how, choice.reason);
}

// A rule that sends a matrix to AdamW shows that its writer has seen to the head.
bool lacks_a_head(const std::vector<Parameter>& parameters, const RoutingSettings& settings) {
  const auto any = [&](auto test) { return std::ranges::any_of(parameters, test); };
  const auto is_head = [&](const Parameter& p) {
    const RouteRule* rule = first_rule(p.spec.name, settings);
    return p.spec.role == Role::kHead ||
           (p.spec.role == Role::kEmbedding && !p.spec.aliases.empty()) ||
           (rule != nullptr && rule->to && p.route != Route::kMuon && p.spec.shape.size() > 1);
  };
  return !conventions_of(settings.dialect).routes_by_name && !any(is_head) &&
         any([](const Parameter& p) { return p.route == Route::kMuon; }) &&
         any([](const Parameter& p) { return p.spec.role != Role::kUndeclared; });
}

auto rates_of(const Parameter& p) { return std::pair(p.lr_scale, p.weight_decay); }

void check_rule_matches(const RouteRule& rule, const std::vector<ParameterSpec>& specs,
                        const RoutingSettings& settings) {
  constexpr std::size_t kNamesShown = 12;
  std::vector<std::string> names;
  for (const ParameterSpec& spec : specs) {
    const auto matches_rule = [&](const std::string& name) { return matches(rule, name); };
    if (matches_rule(spec.name) || std::ranges::any_of(spec.aliases, matches_rule)) return;
    if (names.size() < kNamesShown) names.push_back(spec.name);
  }
  refuse(by_rule(settings, rule), " matches no parameter; it must match a whole name, such as ",
         c10::Join(", ", names), specs.size() > names.size() ? ", ..." : "");
}

}  // namespace

std::string shape_text(const std::vector<std::int64_t>& shape) {
  return join_words("[", c10::Join(", ", shape), "]");
}

std::vector<Parameter> route_parameters(const std::vector<ParameterSpec>& specs,
                                        const RoutingSettings& settings) {
  for (const RouteRule& rule : settings.rules) check_rule_matches(rule, specs, settings);
  std::vector<Parameter> parameters;
  parameters.reserve(specs.size());
  for (const ParameterSpec& spec : specs) {
    const Choice first = choose_for(spec.name, spec, settings);
    Parameter p = apply(first, spec, settings);
    for (const std::string& alias : spec.aliases) {
      const Choice by_alias = choose_for(alias, spec, settings);
      const Parameter other = apply(by_alias, spec, settings);
      if (other.route != p.route || other.matrix_rows != p.matrix_rows) {
        refuse(first.key.empty() ? by_alias : first, ": ", spec.name, " and ", alias,
               " are one tied tensor, but have different routes: ", word_of(p.route), " by ",
               p.reason, " and ", word_of(other.route), " by ", other.reason,
               "; give both names the same one");
      }
      if (by_alias.key.empty() || rates_of(other) == rates_of(p)) continue;
      if (first.key.empty()) {
        p = other;
        continue;
      }
      refuse(by_alias, " and ", p.reason, " give ", alias, " and ", spec.name,
             ", which are one tied tensor, different lr_scale or weight_decay");
    }
    parameters.push_back(std::move(p));
  }
  const auto is_by_head = [](const Parameter& p) {
    return !p.matrix_rows.empty() && p.matrix_rows.front() == p.spec.head_size;
  };
  const bool has_muon = std::ranges::count(parameters, Route::kMuon, &Parameter::route) > 0;
  if (settings.per_head && has_muon && std::ranges::none_of(parameters, is_by_head)) {
    throw Error(
        ErrorKind::kInvalid,
        "training.muon.per_head: the model shows no attention heads on the Muon route; give "
        "its queries, keys and values a rule with `to: muon` and `heads`",
        "training.muon.per_head");
  }
  return parameters;
}

Parameter on_saved_route(const ParameterSpec& spec, const FullRoute& saved,
                         const RoutingSettings& settings) {
  const RouteRule* rule = first_rule(spec.name, settings);
  for (const std::string& alias : spec.aliases) {
    if (rule == nullptr) rule = first_rule(alias, settings);
  }
  return with_rates(spec, saved, rule != nullptr ? *rule : RouteRule(), "as it was saved");
}

std::vector<std::string> routing_warnings(const std::vector<Parameter>& parameters,
                                          const RoutingSettings& settings) {
  std::set<const RouteRule*> used;
  for (const Parameter& p : parameters) {
    used.insert(first_rule(p.spec.name, settings));
    for (const std::string& alias : p.spec.aliases) used.insert(first_rule(alias, settings));
  }
  std::vector<std::string> warnings;
  for (const RouteRule& rule : settings.rules) {
    if (used.contains(&rule)) continue;
    warnings.push_back(by_rule(settings, rule).reason +
                       " has no effect, since earlier rules take all that it matches; the first "
                       "match wins, so move it up");
  }
  if (lacks_a_head(parameters, settings)) {
    warnings.emplace_back(
        "no output head was found, so Muon may take it; name it in `heads`, or send it to adamw "
        "with a rule");
  }
  return warnings;
}

double update_scale(const MuonSettings& muon, const FullRoute& parameter, std::int64_t rows) {
  return parameter.scales_as_transposed ? update_scale(muon, parameter.cols, rows)
                                        : update_scale(muon, rows, parameter.cols);
}

double weight_decay_of(const Parameter& parameter, const OptimizerSettings& settings) {
  if (parameter.route == Route::kMuon)
    return parameter.weight_decay.value_or(settings.muon.weight_decay);
  return parameter.weight_decay.value_or(
      parameter.route == Route::kAdamw ? settings.adam.weight_decay : 0);
}

std::string route_text(const FullRoute& route) {
  std::vector<std::string> runs;
  for (auto first = route.matrix_rows.begin(); first != route.matrix_rows.end();) {
    const auto end = std::find_if(first, route.matrix_rows.end(),
                                  [&](std::int64_t rows) { return rows != *first; });
    runs.push_back(join_words(end - first > 1 ? join_words(end - first, " of ") : "", *first, "x",
                              route.cols));
    first = end;
  }
  return join_words(word_of(route.route), runs.empty() ? "" : " as ", c10::Join(", ", runs),
                    route.order.moves_elements() && !runs.empty() ? " in another order" : "",
                    route.scales_as_transposed ? " with its transpose's scale" : "");
}

}  // namespace muond
