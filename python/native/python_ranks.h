#pragma once

#include <memory>

#include "muond/communicator.h"

namespace muond {

// The ranks that muond/torch/_ranks.py knows under `number`. Their transfers are Python's, through
// two operators that it defines, so nothing here depends on torch.distributed's C++.
[[nodiscard]] std::unique_ptr<Communicator> python_ranks(std::int64_t number, int rank,
                                                         int world_size);

}  // namespace muond
