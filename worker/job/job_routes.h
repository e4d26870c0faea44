#pragma once

#include "core/state/saved_state.h"
#include "models/workload.h"
#include "muond/v1/job.pb.h"

namespace muond {

struct JobRoutes {
  std::vector<Parameter> parameters;
  std::vector<std::string> warnings;
};

// Throws kInvalid for a rule that cannot apply.
[[nodiscard]] JobRoutes routes_of(const v1::Job& job, const Workload& workload);

// For a run that goes on from its own checkpoint: the routes that it was saved with, and a warning
// if today's defaults differ from them.
[[nodiscard]] JobRoutes saved_routes_of(const v1::Job& job, const Workload& workload,
                                        const std::vector<SavedParameter>& saved);

}  // namespace muond
