#include "worker/checkpoint/restore.h"

#include "core/base/fail.h"
#include "core/base/wording.h"
#include "worker/job/job_settings.h"

namespace muond {
namespace {

bool same_matrices(const v1::SavedParameter& saved, const Parameter& parameter) {
  return saved.cols() == parameter.cols &&
         std::ranges::equal(saved.matrix_rows(), parameter.matrix_rows);
}

// Pairs the job's parameters with the saved ones.
std::vector<Carried> match(const v1::Manifest& manifest, const std::vector<Parameter>& parameters,
                           bool routes_too) {
  std::map<std::string, const v1::SavedParameter*> unmatched;
  for (const v1::SavedParameter& saved : manifest.parameters()) unmatched[saved.name()] = &saved;

  std::vector<Carried> carried;
  std::vector<std::string> differences;
  for (const Parameter& parameter : parameters) {
    const std::string& name = parameter.spec.name;
    const auto node = unmatched.extract(name);
    if (node.empty()) {
      differences.push_back(name + " is not in it");
      continue;
    }
    const v1::SavedParameter& saved = *node.mapped();
    if (!std::ranges::equal(saved.shape(), parameter.spec.shape)) {
      differences.push_back(fmt::format("{} has shape {} there and {} here", name,
                                        shape_text({saved.shape().begin(), saved.shape().end()}),
                                        shape_text(parameter.spec.shape)));
    } else if (routes_too && saved.route() != route_name(parameter.route)) {
      differences.push_back(fmt::format("{} has route {} there and {} here", name, saved.route(),
                                        route_name(parameter.route)));
    } else if (routes_too && !same_matrices(saved, parameter)) {
      differences.push_back(name + " is cut into other matrices there");
    }
    carried.push_back({&saved, true, true, true});
  }
  for (const auto& [name, saved] : unmatched)
    differences.push_back(name + " is in it but not in the model");
  if (!differences.empty()) {
    fail(ErrorKind::kRefused, "the checkpoint of step {} does not fit the job: {}", manifest.step(),
         first_few(differences, 20, "; "));
  }
  return carried;
}

}  // namespace

std::vector<Carried> carry_all(const v1::Manifest& manifest,
                               const std::vector<Parameter>& parameters) {
  return match(manifest, parameters, /*routes_too=*/true);
}

std::vector<Carried> carry_compatible(const v1::Manifest& manifest,
                                      const std::vector<Parameter>& parameters,
                                      const OptimizerSettings& settings) {
  const OptimizerSettings before = optimizer_settings(manifest.job());
  std::vector<Carried> carried = match(manifest, parameters, /*routes_too=*/false);
  for (std::size_t index = 0; index < carried.size(); ++index) {
    Carried& own = carried[index];
    const Route route = parameters[index].route;
    const bool muon_on_both =
        route == Route::kMuon && own.saved->route() == route_name(Route::kMuon);
    const bool adam_on_both =
        route_name(route).starts_with("adam") && own.saved->route().starts_with("adam");
    own.moments = adam_on_both || (muon_on_both && averages_momentum(before.dialect) ==
                                                       averages_momentum(settings.dialect));
    const bool per_matrix = muon_on_both && same_matrices(*own.saved, parameters[index]);
    own.magma = per_matrix && before.muon.magma && settings.muon.magma;
    own.neuron_variance = per_matrix && before.muon.normuon_beta2 && settings.muon.normuon_beta2;
  }
  return carried;
}

std::vector<std::string> describe_carried(const std::vector<Carried>& carried,
                                          const std::vector<Parameter>& parameters,
                                          const OptimizerSettings& settings) {
  // By whether it is reset, then by kind of state.
  std::map<std::pair<bool, std::string>, std::vector<std::string>> names;
  for (std::size_t index = 0; index < carried.size(); ++index) {
    const Parameter& parameter = parameters[index];
    const auto note = [&](bool kept, const char* state) {
      names[{!kept, state}].push_back(parameter.spec.name);
    };
    if (parameter.route == Route::kFrozen) continue;
    note(carried[index].moments,
         parameter.route == Route::kMuon ? "Muon momentum" : "Adam moments");
    if (parameter.route != Route::kMuon) continue;
    if (settings.muon.magma) note(carried[index].magma, "Magma scores");
    if (settings.muon.normuon_beta2) note(carried[index].neuron_variance, "NorMuon rows");
  }
  std::vector<std::string> lines{
      "kept all weights, and the step, from which the schedules and the data go on"};
  for (const auto& [what, list] : names) {
    const auto& [reset, state] = what;
    lines.push_back(
        fmt::format("{} the {} of {}", reset ? "reset" : "kept", state, first_few(list, 2)));
  }
  return lines;
}

void restore_state(const CheckpointReader& reader, const std::vector<Carried>& carried,
                   ShardedOptimizer& optimizer) {
  OptimizerState& state = optimizer.state();
  for (const StateRows& rows : state.rows(optimizer.plan())) {
    const Carried& own = carried[rows.parameter];
    if (rows.kind != kMasterKind &&
        !(rows.kind == kNeuronVarianceKind ? own.neuron_variance : own.moments))
      continue;
    rows.values.view({-1}).copy_(reader.read(
        rows.kind, own.saved->name(), rows.first_row * rows.values.size(1), rows.values.numel()));
  }
  for (std::size_t index = 0; index < carried.size(); ++index) {
    const v1::SavedParameter& saved = *carried[index].saved;
    if (carried[index].moments) state.shared[index].updates = saved.updates();
    if (carried[index].magma) {
      state.shared[index].magma_scores.assign(saved.magma_scores().begin(),
                                              saved.magma_scores().end());
    }
  }
}

}  // namespace muond
