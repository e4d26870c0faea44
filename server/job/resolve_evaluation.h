#pragma once

#include "muond/v1/job.pb.h"
#include "server/schema/origins.h"

namespace muond {

// Checks and completes `training.best`, `stop_after_evaluations` and `samples`.
void resolve_evaluation(v1::Job& job, const Origins& origins);

}  // namespace muond
