#pragma once

#include <optional>

#include "core/base/file.h"
#include "muond/v1/plan.pb.h"
#include "muond/v1/stored_run.pb.h"

namespace muond {

// Checks what only the model and the data can tell of a resolved job, and reports its routes and
// each rank's share. With `fork_from`, a checkpoint, it also says what a fork would keep of it.
// With `inputs`, it also replaces what is known of the job's files with what they hold now, and
// copies a Python task's modules to `code`, unless that has them already.
[[nodiscard]] v1::Plan plan_job(const v1::Job& job, const v1::Placement& placement,
                                const fs::path& code, const std::optional<fs::path>& fork_from,
                                v1::Inputs* inputs);

}  // namespace muond
