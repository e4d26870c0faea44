#pragma once

#include "muond/v1/stored_run.pb.h"

namespace muond {

// `bind_inputs` of models/data/input_file.h, in the service's types. Call it once the job's
// workload is made.
[[nodiscard]] v1::Inputs bind_job_inputs(const v1::Inputs& known);

}  // namespace muond
