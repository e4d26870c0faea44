#include "core/state/inherited.h"

#include <map>

#include "core/base/error.h"
#include "core/base/wording.h"

namespace muond {
namespace {

bool same_matrices(const SavedParameter& saved, const Parameter& parameter) {
  return saved.cols == parameter.cols && saved.matrix_rows == parameter.matrix_rows;
}

bool is_adam(Route route) { return route == Route::kAdamw || route == Route::kAdam; }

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
      differences.push_back(c10::str(name, " has shape ", shape_text(saved.shape), " there and ",
                                     shape_text(parameter.spec.shape), " here"));
    } else if (routes_too && saved.route != parameter.route) {
      differences.push_back(c10::str(name, " has route ", word_of(saved.route), " there and ",
                                     word_of(parameter.route), " here"));
    } else if (routes_too && !same_matrices(saved, parameter)) {
      differences.push_back(name + " is cut into other matrices there");
    }
    inherited.push_back({&saved, true, true, true});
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
    Inherited& own = inherited[index];
    const Route route = parameters[index].route;
    const bool muon_on_both = route == Route::kMuon && own.saved->route == Route::kMuon;
    own.moments =
        (is_adam(route) && is_adam(own.saved->route)) ||
        (muon_on_both && averages_momentum(before.dialect) == averages_momentum(settings.dialect));
    const bool per_matrix = muon_on_both && same_matrices(*own.saved, parameters[index]);
    own.magma = per_matrix && before.muon.magma && settings.muon.magma;
    own.neuron_variance = per_matrix && before.muon.normuon_beta2 && settings.muon.normuon_beta2;
  }
  return inherited;
}

std::vector<std::string> describe_inherited(const std::vector<Inherited>& inherited,
                                            const std::vector<Parameter>& parameters,
                                            const OptimizerSettings& settings) {
  // By whether it is reset, then by kind of state.
  std::map<std::pair<bool, std::string>, std::vector<std::string>> names;
  for (std::size_t index = 0; index < inherited.size(); ++index) {
    const Parameter& parameter = parameters[index];
    const auto note = [&](bool kept, const char* state) {
      names[{!kept, state}].push_back(parameter.spec.name);
    };
    if (parameter.route == Route::kFrozen) continue;
    note(inherited[index].moments,
         parameter.route == Route::kMuon ? "Muon momentum" : "Adam moments");
    if (parameter.route != Route::kMuon) continue;
    if (settings.muon.magma) note(inherited[index].magma, "Magma scores");
    if (settings.muon.normuon_beta2) note(inherited[index].neuron_variance, "NorMuon rows");
  }
  std::vector<std::string> lines{
      "kept all weights, and the step, from which the schedules and the data go on"};
  for (const auto& [what, list] : names) {
    const auto& [reset, state] = what;
    lines.push_back(c10::str(reset ? "reset" : "kept", " the ", state, " of ", first_few(list, 2)));
  }
  return lines;
}

}  // namespace muond
