#pragma once

#include "models/lane_runner.h"
#include "models/workloads.h"
#include "muond/v1/job.pb.h"

namespace muond {

// Turns a resolved job into the models' plain structs. No default is decided here.

enum class Purpose : std::uint8_t { kPlan, kAdmit, kTrain };

// `code` is where a Python task's own modules have been copied, or for kAdmit are to be. Throws
// kInvalid for the key at fault.
[[nodiscard]] std::unique_ptr<Workload> make_workload(const v1::Job& job, const fs::path& code,
                                                      Purpose purpose);

[[nodiscard]] TokenDataSpec token_spec(const v1::Job& job);
[[nodiscard]] Batching batching_of(const v1::Training& training);
[[nodiscard]] DecoderSpec decoder_spec(const v1::Model& model);
[[nodiscard]] bool has_plain_kernels(const v1::Job& job);

[[nodiscard]] at::ScalarType weight_type_of(const v1::Job& job);

}  // namespace muond
