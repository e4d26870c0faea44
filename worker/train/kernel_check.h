#pragma once

#include "models/workload.h"
#include "muond/v1/checkpoint.pb.h"

namespace muond {

// Collective. On a GPU, holds the fused kernels that the job uses against plain PyTorch, and throws
// kRefused on every rank if they differ on any. `saved` is the environment of the run's own last
// checkpoint, or null. Kernels that have passed in the same environment are not checked again.
void check_fused_kernels(const v1::Job& job, const Workload& workload, at::Device device,
                         const v1::Environment& now, const v1::Environment* saved,
                         Communicator& host);

}  // namespace muond
