#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "muond/communicator.h"

// Small collectives on top of any communicator. Those over MPI and NCCL fail with a kTransient
// Error.
namespace muond {

// Collective.
[[nodiscard]] std::vector<std::int64_t> sum(Communicator& comm,
                                            std::span<const std::int64_t> values);

// Collective. Returns each rank's short text, by rank.
[[nodiscard]] std::vector<std::string> all_gather(Communicator& comm, const std::string& text);

// Collective. The sum of all ranks' terms, which is the same however they are dealt to ranks.
[[nodiscard]] double exact_total(Communicator& comm, std::span<const double> terms);

// Collective. Runs `work` on each rank and returns the results by rank. If it throws an Error or a
// file-system error anywhere, every rank throws the lowest failing rank's.
std::vector<std::string> agree(Communicator& comm, const std::function<std::string()>& work);

}  // namespace muond
