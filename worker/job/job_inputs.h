#pragma once

#include "models/workload.h"
#include "muond/v1/stored_run.pb.h"

namespace muond {

// `bind_inputs` of models/data/input_file.h, in the service's types. Call it once the job's
// workload is made.
[[nodiscard]] v1::Inputs bind_job_inputs(const v1::Inputs& known);

// The same, with a digest of a task's samples. Loading those may change a data set that has state,
// so a rank does not call it.
[[nodiscard]] v1::Inputs examine_job_inputs(const v1::Inputs& known, const Workload& workload);

// For a helper, which opens only some of a run's files. Throws kInvalid, with `remedy`, if one of
// those has changed. Without a `workload`, no task's samples are looked at.
void check_opened_inputs(const v1::Inputs& recorded, const Workload* workload,
                         std::string_view remedy);

}  // namespace muond
