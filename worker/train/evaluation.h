#pragma once

#include <functional>

#include "muond/v1/helper.pb.h"

namespace muond {

// Scores a verified checkpoint, or else the job's initial weights, on the job's validation data, in
// this process alone. It allocates no optimizer state. `tell` gets a line of progress.
[[nodiscard]] v1::Evaluation evaluate_job(const v1::HelperRequest::Evaluate& request,
                                          const std::function<void(const std::string&)>& tell);

}  // namespace muond
