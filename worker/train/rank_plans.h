#pragma once

#include "core/session_plan.h"
#include "models/workload.h"
#include "muond/v1/plan.pb.h"

// Each rank's memory and traffic, for the job and the placement in a plan.
namespace muond {

// Fills in the plan's ranks, for the first choice of `resources.partial_sums` that fits, or else
// the last.
[[nodiscard]] SessionPlan choose_session(v1::Plan& plan, const Workload& workload,
                                         const std::vector<Parameter>& parameters,
                                         NsHardware hardware);

// After `choose_session`: words for a `resources.expert_ranks` that would help, or none.
[[nodiscard]] std::string suggest_expert_ranks(const v1::Plan& plan, const Workload& workload,
                                               const SessionPlan& session);

}  // namespace muond
