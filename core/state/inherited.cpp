#include "core/state/inherited.h"

#include <map>

#include "core/base/error.h"
#include "core/base/join_words.h"
#include "core/base/wording.h"
#include "core/optim/conventions.h"

namespace muond {
namespace {

bool same_matrices(const SavedParameter& saved, const Parameter& parameter) {
  return saved.cols == parameter.cols && saved.matrix_rows == parameter.matrix_rows &&
         saved.order == parameter.order && saved.neuron_size == parameter.neuron_size;
}

bool is_adam(Route route) { return route == Route::kAdamw || route == Route::kAdam; }

bool is_moment(const StateKind& kind) {
  return kind.name == kMomentum.name || kind.name == kVariance.name;
}

// Pairs the model's parameters with the saved ones.
std::vector<Inherited> match(const std::vector<SavedParameter>& all_saved,
                             const std::vector<Parameter>& parameters, bool routes_too) {
  std::map<std::string, const SavedParameter*> unmatched;
  for (const SavedParameter& saved : all_saved) unmatched[saved.name] = &saved;
  std::vector<Inherited> inherited;
  std::vector<std::string> differences;
  for (const Parameter& parameter : parameters) {
    const std::string& name = parameter.spec.name;
    const auto node = unmatched.extract(name);
    if (node.empty()) {
      differences.push_back(name + " is not in it");
      continue;
    }
    const SavedParameter& saved = *node.mapped();
    if (saved.shape != parameter.spec.shape) {
      differences.push_back(join_words(name, " has shape ", shape_text(saved.shape), " there and ",
                                       shape_text(parameter.spec.shape), " here"));
    } else if (routes_too && saved.route != parameter.route) {
      differences.push_back(join_words(name, " has route ", word_of(saved.route), " there and ",
                                       word_of(parameter.route), " here"));
    } else if (routes_too && !same_matrices(saved, parameter)) {
      differences.push_back(name + " is cut into other matrices there");
    }
    inherited.push_back({&saved});
  }
  for (const auto& [name, saved] : unmatched)
    differences.push_back(name + " is in it but not in the model");
  if (!differences.empty())
    throw Error(ErrorKind::kRefused,
                "the saved state does not fit the model: " + first_few(differences, 20, "; "));
  return inherited;
}

}  // namespace

std::vector<Inherited> inherit_all(const std::vector<SavedParameter>& saved,
                                   const std::vector<Parameter>& parameters) {
  return match(saved, parameters, /*routes_too=*/true);
}

std::vector<Inherited> inherit_compatible(const std::vector<SavedParameter>& saved,
                                          const OptimizerSettings& before,
                                          const std::vector<Parameter>& parameters,
                                          const OptimizerSettings& settings) {
  std::vector<Inherited> inherited = match(saved, parameters, /*routes_too=*/false);
  for (std::size_t index = 0; index < inherited.size(); ++index) {
    const SavedParameter& saved = *inherited[index].saved;
    const Route route = parameters[index].route;
    const bool muon_on_both = route == Route::kMuon && saved.route == Route::kMuon;
    const bool keeps_moments =
        (is_adam(route) && is_adam(saved.route)) ||
        (muon_on_both && conventions_of(before.dialect).averages_momentum ==
                             conventions_of(settings.dialect).averages_momentum);
    const std::vector<StateKind> saved_kinds = state_kinds(before, saved.route);
    for (const StateKind& kind : state_kinds(settings, route)) {
      const bool is_kept =
          is_moment(kind) ? keeps_moments
                          : same_matrices(saved, parameters[index]) &&
                                std::ranges::count(saved_kinds, kind.name, &StateKind::name) > 0;
      if (!is_kept) inherited[index].reset.insert(kind.name);
    }
  }
  return inherited;
}

std::vector<std::string> describe_inherited(const std::vector<Inherited>& inherited,
                                            const std::vector<Parameter>& parameters,
                                            const OptimizerSettings& settings) {
  // By whether it is reset, then by kind of state.
  std::map<std::pair<bool, std::string_view>, std::vector<std::string>> names;
  for (std::size_t index = 0; index < inherited.size(); ++index) {
    const Parameter& parameter = parameters[index];
    for (const StateKind& kind : state_kinds(settings, parameter.route)) {
      if (kind.name == kMaster.name || kind.name == kVariance.name) continue;
      const char* moments = parameter.route == Route::kMuon ? "Muon momentum" : "Adam moments";
      names[{inherited[index].reset.contains(kind.name), is_moment(kind) ? moments : kind.title}]
          .push_back(parameter.spec.name);
    }
  }
  std::vector<std::string> lines{
      "kept all weights, and the step, from which the schedules and the data go on"};
  for (const auto& [what, list] : names) {
    const auto& [reset, state] = what;
    lines.push_back(
        join_words(reset ? "reset" : "kept", " the ", state, " of ", first_few(list, 2)));
  }
  return lines;
}

}  // namespace muond
