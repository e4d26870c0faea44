#pragma once

#include "muond/v1/job.pb.h"
#include "server/schema/origins.h"

namespace muond {

[[nodiscard]] inline bool runs_in_python(const v1::Model& model) {
  return model.type() == "python" || model.type() == "transformers";
}

// Checks the keys of such a model and of a task's data, and fills in their defaults.
void resolve_python(v1::Job& job, const Origins& origins);

}  // namespace muond
