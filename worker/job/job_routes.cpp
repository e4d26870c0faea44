#include "worker/job/job_routes.h"

#include "common/formats/optimizer_keys.h"
#include "core/base/fail.h"
#include "core/base/wording.h"

namespace muond {
namespace {

// Empty if the job's rules do not fit today's description of the model.
JobRoutes routes_if_any(const v1::Job& job, const Workload& workload) {
  try {
    return routes_of(job, workload);
  } catch (const Error&) {
    return {};
  }
}

// Off the Muon route, the order of the elements changes no update.
bool updates_alike(const FullRoute& one, const FullRoute& other) {
  return one.route == other.route && (one.route != Route::kMuon || one == other);
}

}  // namespace

JobRoutes routes_of(const v1::Job& job, const Workload& workload) {
  const RoutingSettings routing = routing_settings(job);
  std::vector<Parameter> parameters = route_parameters(workload.parameters(), routing);
  for (const Parameter& parameter : parameters) {
    const bool is_clipped = job.training().muon().has_qk_clip() && parameter.spec.head_size > 0;
    if (!is_clipped || !parameter.order.moves_elements()) continue;
    refuse_key("training.muon.qk_clip",
               "scales the rows of {}, and its route ({}) takes other axes as rows; remove either",
               parameter.spec.name, parameter.reason);
  }
  std::vector<std::string> warnings = routing_warnings(parameters, routing);
  return {std::move(parameters), std::move(warnings)};
}

JobRoutes saved_routes_of(const v1::Job& job, const Workload& workload,
                          const std::vector<SavedParameter>& saved) {
  std::map<std::string_view, const SavedParameter*> by_name;
  for (const SavedParameter& parameter : saved) by_name[parameter.name] = &parameter;
  const auto was_saved = [&](const ParameterSpec& spec) {
    return by_name.contains(spec.name) && by_name.at(spec.name)->shape == spec.shape;
  };
  // The load then refuses the checkpoint, and names what differs.
  if (!std::ranges::all_of(workload.parameters(), was_saved)) return routes_of(job, workload);

  const RoutingSettings routing = routing_settings(job);
  const JobRoutes today = routes_if_any(job, workload);
  JobRoutes kept{{}, today.warnings};
  std::vector<std::string> differences;
  for (const ParameterSpec& spec : workload.parameters()) {
    Parameter& parameter =
        kept.parameters.emplace_back(on_saved_route(spec, *by_name.at(spec.name), routing));
    if (today.parameters.empty()) continue;
    const Parameter& fresh = today.parameters[kept.parameters.size() - 1];
    if (updates_alike(parameter, fresh)) {
      parameter.reason = fresh.reason;
    } else {
      differences.push_back(fmt::format("{} takes {}, and would take {}", spec.name,
                                        route_text(parameter), route_text(fresh)));
    }
  }
  if (differences.empty()) return kept;
  kept.warnings.push_back(fmt::format(
      "the run goes on under the routes that it was saved with, and a fork would take today's "
      "defaults: {}",
      first_few(differences, 4, "; ")));
  return kept;
}

}  // namespace muond
