#pragma once

#include <memory>
#include <string>

#include "muond/communicator.h"

namespace muond {

// The ranks of the torch.distributed process group with this name, for tensors on `device`. It does
// not communicate, and does not keep the group alive. Deadlines are the group's own. The first
// transfer throws kInvalid unless the group has Gloo or NCCL for the device; until then, as while a
// trainer's model is still on the CPU, it need not.
[[nodiscard]] std::unique_ptr<Communicator> join_process_group(const std::string& name,
                                                               at::Device device);

}  // namespace muond
