#pragma once

#include <optional>

#include "core/base/file.h"
#include "muond/v1/run.pb.h"

namespace muond {

// Scores a verified checkpoint, or else the job's initial weights, on the job's validation data, in
// this process alone. It allocates no optimizer state. `code` is as for `make_workload`.
[[nodiscard]] v1::Evaluation evaluate_job(v1::Job job, const fs::path& code,
                                          const std::optional<fs::path>& checkpoint,
                                          bool uses_average);

}  // namespace muond
