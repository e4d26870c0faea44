#pragma once

#include <memory>
#include <vector>

#include "core/comm/communicator.h"

namespace muond {

// Ranks as threads of one process, for tensors on any one device. It lets a test run many worlds
// quickly, and several ranks on a single GPU.
[[nodiscard]] std::vector<std::shared_ptr<Communicator>> thread_world(int size);

// For a rank of such a world: the bytes that it has sent to each rank since the last call.
[[nodiscard]] std::vector<std::int64_t> take_sent_bytes(Communicator& rank);

}  // namespace muond
