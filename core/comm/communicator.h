#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "muond/communicator.h"

// Small collectives on top of any communicator. The project's own throw a kTransient Error.
namespace muond {

// Collective.
[[nodiscard]] std::vector<std::int64_t> sum(Communicator& comm,
                                            std::span<const std::int64_t> values);

// Collective. Returns each rank's short text, by rank.
[[nodiscard]] std::vector<std::string> all_gather(Communicator& comm, const std::string& text);

}  // namespace muond
