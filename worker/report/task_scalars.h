#pragma once

#include "models/workload.h"

namespace muond {

// Collective. Each scalar's mean over the passes that logged it, weighted by their targets. One
// whose mean is not finite is left out.
[[nodiscard]] std::map<std::string, double> mean_scalars(std::span<const PassResult> own_results,
                                                         Communicator& comm);

}  // namespace muond
