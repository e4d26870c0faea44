#pragma once

#include <functional>

#include "muond/v1/helper.pb.h"

namespace muond {

// Checks what only the model and the data can tell of a resolved job, and reports its routes and
// each rank's share. For a fork it also says what that would keep.
[[nodiscard]] v1::HelperReply plan_job(const v1::HelperRequest::PlanJob& request);

// The same for each of a sweep's jobs. `tell` gets a line of progress.
[[nodiscard]] v1::HelperReply plan_jobs(const v1::HelperRequest::PlanJobs& request,
                                        const std::function<void(const std::string&)>& tell);

}  // namespace muond
