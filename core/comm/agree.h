#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/comm/communicator.h"

namespace muond {

// Collective. Runs `work` on each rank and returns the results by rank. If it throws an Error or a
// file-system error anywhere, every rank throws the lowest failing rank's.
std::vector<std::string> agree(Communicator& comm, const std::function<std::string()>& work);

}  // namespace muond
