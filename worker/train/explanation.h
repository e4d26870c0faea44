#pragma once

#include <functional>

#include "muond/v1/helper.pb.h"

namespace muond {

// Whether `explain_step` builds the job's model. A language model's samples need only its data.
[[nodiscard]] bool needs_model(const v1::HelperRequest::Explain& request);

// Lists a step's samples, and if asked trains up to that step again, in this process alone. It
// writes nothing. `tell` gets a line of progress.
[[nodiscard]] v1::Explanation explain_step(const v1::HelperRequest::Explain& request,
                                           const std::function<void(const std::string&)>& tell);

}  // namespace muond
