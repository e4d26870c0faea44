#pragma once

#include <memory>
#include <string>

#include "muond/communicator.h"

namespace muond {

// The ranks of the torch.distributed process group with this name, for tensors on `device`. It does
// not communicate, and does not keep the group alive. Deadlines are the group's own. Throws
// kInvalid unless the group has Gloo or NCCL for the device.
[[nodiscard]] std::unique_ptr<Communicator> join_process_group(const std::string& name,
                                                               at::Device device);

}  // namespace muond
