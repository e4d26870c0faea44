#pragma once

#include <exception>

#include "common/process/failure.h"
#include "muond/v1/job.pb.h"

namespace muond {

// What the daemon is told of an exception. `job` is the one that was training, if any.
[[nodiscard]] v1::Failure describe_exception(const std::exception& error,
                                             const v1::Job* job = nullptr);

}  // namespace muond
