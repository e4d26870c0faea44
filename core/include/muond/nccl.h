#pragma once

#include <chrono>
#include <memory>

#include "muond/communicator.h"

namespace muond {

// In the target muond::nccl. Collective over `host`, which only carries NCCL's id. Joins the same
// ranks for tensors on `device`, a GPU that no other rank uses. After an error, or `timeout` in
// which a transfer has not finished, the communicator aborts: whatever waits for the GPU then
// returns, and the next call throws.
[[nodiscard]] std::unique_ptr<Communicator> join_nccl_world(Communicator& host, at::Device device,
                                                            std::chrono::duration<double> timeout);

}  // namespace muond
