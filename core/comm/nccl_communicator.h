#pragma once

#include <chrono>
#include <memory>

#include "core/comm/communicator.h"

namespace muond {

// Collective over `host`, which only carries NCCL's id. Joins the same ranks for tensors on
// `device`, a GPU that no other rank uses. A wait fails, and aborts the communicator, after
// `timeout`. Throws kInvalid in a build without CUDA.
[[nodiscard]] std::unique_ptr<Communicator> join_nccl_world(Communicator& host, at::Device device,
                                                            std::chrono::duration<double> timeout);

}  // namespace muond
