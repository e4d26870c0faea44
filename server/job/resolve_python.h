#pragma once

#include "muond/v1/job.pb.h"
#include "server/schema/origins.h"

namespace muond {

// Checks the keys of such a model and of a task's data, and fills in their defaults.
void resolve_python(v1::Job& job, const Origins& origins);

}  // namespace muond
