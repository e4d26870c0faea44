#include "core/optim/routing.h"

#include <c10/util/StringUtil.h>
#include <c10/util/accumulate.h>
#include <fnmatch.h>

#include <algorithm>
#include <cctype>
#include <numeric>
#include <set>

#include "core/base/require.h"

namespace muond {
namespace {

using Shape = std::vector<std::int64_t>;

// One name's route, before it is applied to the shape.
struct Choice {
  RouteRule how;
  std::string reason;
  // Of the rule that chose it, or empty.
  std::string key;
};

template <typename... Parts>
[[noreturn]] void refuse(const Choice& choice, const Parts&... parts) {
  throw Error(ErrorKind::kInvalid, c10::str(choice.reason, parts...), choice.key);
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

Choice by_deepmd_rules(const std::string& name, const ParameterSpec& spec) {
  const std::string leaf = leaf_of(name);
  if (leaf == "b" || leaf.find("bias") != std::string::npos)
    return choose(Route::kAdam, "named as a bias");
  if (leaf.starts_with("adam_")) return choose(Route::kAdam, "name starts with adam_");
  if (leaf.starts_with("adamw_")) return choose(Route::kAdamw, "name starts with adamw_");
  const std::size_t rank = without_ones(spec.shape).size();
  return choose(rank < 2 ? Route::kAdam : Route::kMuon, c10::str("effective rank ", rank));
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
    case Role::kUndeclared:
      break;
  }
  return spec.shape.size() < 2 ? choose(Route::kAdamw, "fewer than two dimensions")
                               : choose(Route::kMuon, "two or more dimensions");
}

// The shape from which Muon's matrices are cut.
Shape matrix_shape(const ParameterSpec& spec, Dialect dialect) {
  const Shape effective = without_ones(spec.shape);
  return dialect == Dialect::kDeepmd && effective.size() >= 2 ? effective : spec.shape;
}

Choice by_default(const std::string& name, const ParameterSpec& spec,
                  const RoutingSettings& settings) {
  if (spec.frozen) return choose(Route::kFrozen, "frozen in the model");
  if (!settings.use_muon) return choose(Route::kAdamw, "training.optimizer is adamw");
  const bool by_name = settings.dialect == Dialect::kDeepmd && spec.role != Role::kEmbedding &&
                       spec.role != Role::kHead && spec.role != Role::kRouter;
  Choice choice = by_name ? by_deepmd_rules(name, spec) : by_role(spec);
  if (choice.how.to == Route::kMuon && settings.muon_mode == StackView::kLeaveToAdamw &&
      matrix_shape(spec, settings.dialect).size() > 2) {
    return choose(Route::kAdamw, "more than two dimensions, and muon_mode is 2d");
  }
  return choice;
}

bool matches(const RouteRule& rule, const std::string& name) {
  return fnmatch(rule.match.c_str(), name.c_str(), 0) == 0;
}

Choice by_rule(const RoutingSettings& settings, const RouteRule& rule) {
  const std::string key = c10::str("training.routes[", &rule - settings.rules.data(), "]");
  return {rule, c10::str(key, " (\"", rule.match, "\")"), key};
}

// Or null.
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
  if (rule->keeps_route) choice.how.to = by_default(name, spec, settings).how.to;
  return choice;
}

void cut_into_blocks(Parameter& p, const Choice& choice) {
  const RouteRule& how = choice.how;
  if (p.matrix_rows.size() != 1 || p.flattened) {
    refuse(choice, " splits ", p.spec.name, ", whose shape ", shape_text(p.spec.shape),
           " is not one matrix");
  }
  if (how.heads) {
    if (p.rows % *how.heads != 0) {
      refuse(choice, ": heads is ", *how.heads, ", which does not divide the ", p.rows, " rows of ",
             p.spec.name);
    }
    p.matrix_rows.assign(*how.heads, p.rows / *how.heads);
    return;
  }
  const std::int64_t total = std::reduce(how.split.begin(), how.split.end());
  if (total != p.rows) {
    refuse(choice, ": split ", shape_text(how.split), " adds up to ", total, ", but ", p.spec.name,
           " has ", p.rows, " rows");
  }
  p.matrix_rows = how.split;
}

void view_as_matrices(Parameter& p, const Choice& choice, const RoutingSettings& settings) {
  const RouteRule& how = choice.how;
  const Shape shape = matrix_shape(p.spec, settings.dialect);
  if (shape.size() < 2) {
    refuse(choice, " sends ", p.spec.name, " to Muon, but its shape ", shape_text(p.spec.shape),
           " is not a matrix; send it to adamw with an earlier rule, or narrow this one");
  }
  const std::int64_t elements = c10::multiply_integers(shape);
  if (elements == 0) return;

  const StackView by_role =
      p.spec.role == Role::kConvolution ? StackView::kFlat : StackView::kSlice;
  const bool flat = shape.size() > 2 &&
                    how.view.value_or(settings.muon_mode.value_or(by_role)) == StackView::kFlat;
  p.flattened = flat && settings.dialect != Dialect::kDeepmd;
  p.cols = p.flattened ? elements / shape.front() : shape.back();
  p.rows = elements / p.cols;
  const std::int64_t rows_each = flat ? p.rows : shape[shape.size() - 2];
  p.matrix_rows.assign(p.rows / rows_each, rows_each);
  if (how.heads || !how.split.empty()) {
    cut_into_blocks(p, choice);
  } else if (!p.spec.blocks.empty() && !flat) {
    require(std::reduce(p.spec.blocks.begin(), p.spec.blocks.end()) == p.rows, "the blocks ",
            shape_text(p.spec.blocks), " of ", p.spec.name, " do not add up to its ", p.rows,
            " rows");
    p.matrix_rows = p.spec.blocks;
  }
}

Parameter apply(const Choice& choice, const ParameterSpec& spec, const RoutingSettings& settings) {
  Parameter p;
  p.spec = spec;
  p.route = choice.how.to;
  p.reason = choice.reason;
  p.lr_scale = choice.how.lr_scale.value_or(1);
  p.weight_decay = choice.how.weight_decay;
  const std::int64_t elements = c10::multiply_integers(spec.shape);
  p.cols = elements == 0 || spec.shape.empty() ? 1 : elements / spec.shape.front();
  p.rows = elements / p.cols;
  if (p.route == Route::kMuon) view_as_matrices(p, choice, settings);
  return p;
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
  return c10::str("[", c10::Join(", ", shape), "]");
}

std::vector<Parameter> route_parameters(const std::vector<ParameterSpec>& specs,
                                        const RoutingSettings& settings) {
  for (const RouteRule& rule : settings.rules) check_rule_matches(rule, specs, settings);
  std::vector<Parameter> parameters;
  parameters.reserve(specs.size());
  for (const ParameterSpec& spec : specs) {
    const Choice own = choose_for(spec.name, spec, settings);
    Parameter p = apply(own, spec, settings);
    for (const std::string& alias : spec.aliases) {
      const Choice by_alias = choose_for(alias, spec, settings);
      const Parameter other = apply(by_alias, spec, settings);
      if (other.route != p.route || other.matrix_rows != p.matrix_rows) {
        refuse(own.key.empty() ? by_alias : own, ": ", spec.name, " and ", alias,
               " are one tied tensor, but have different routes: ", word_of(p.route), " by ",
               p.reason, " and ", word_of(other.route), " by ", other.reason,
               "; give both names the same one");
      }
      if (by_alias.key.empty() || rates_of(other) == rates_of(p)) continue;
      if (own.key.empty()) {
        p = other;
        continue;
      }
      refuse(by_alias, " and ", p.reason, " give ", alias, " and ", spec.name,
             ", which are one tied tensor, different lr_scale or weight_decay");
    }
    parameters.push_back(std::move(p));
  }
  return parameters;
}

std::vector<std::string> shadowed_rules(const std::vector<Parameter>& parameters,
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
  return warnings;
}

}  // namespace muond
