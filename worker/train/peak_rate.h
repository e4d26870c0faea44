#pragma once

#include <c10/core/Device.h>

#include "muond/v1/job.pb.h"

namespace muond {

// The FLOP/s that this rank could reach in matmuls of the job's precision.
[[nodiscard]] double peak_flops(const v1::Job& job, c10::Device device);

}  // namespace muond
