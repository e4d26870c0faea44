#pragma once

#include "core/comm/communicator.h"

namespace muond {

// The ranks that mpirun started. The tests work on any number of them.
inline Communicator* world = nullptr;

}  // namespace muond
