#pragma once

#include <c10/core/Device.h>

#include <string>
#include <vector>

#include "core/comm/communicator.h"
#include "core/optim/ns_method.h"
#include "muond/v1/run.pb.h"

namespace muond {

// LLVM's and Intel's OpenMP make a file in shared memory that only an orderly exit removes.
void remove_openmp_registration();

// Fixes this process's thread count, allocator and choice of kernels. Call it before any tensor
// work.
void prepare_process(const v1::Job& job, c10::Device device);

// Collective. Describes the ranks' common environment. If `saved` is that of an earlier attempt on
// the same kind of device, its choice for `ns_precision: auto` is kept. Adds a warning for each
// difference, between ranks or from `saved`, that may move bits.
[[nodiscard]] v1::Environment settle_environment(const v1::Job& job, Communicator& comm,
                                                 c10::Device device, const v1::Environment* saved,
                                                 std::vector<std::string>& warnings);

[[nodiscard]] NsHardware hardware_of(const v1::Environment& environment);

}  // namespace muond
