#pragma once

#include <memory>
#include <vector>

#include "core/comm/communicator.h"

namespace muond {

// Ranks as threads of one process, for tensors on any one device. It lets a test run many worlds
// quickly, and several ranks on a single GPU.
[[nodiscard]] std::vector<std::shared_ptr<Communicator>> thread_world(int size);

}  // namespace muond
