#pragma once

#include "core/session_plan.h"
#include "models/workload.h"

namespace muond {

// A workload's weights, with no values yet. Those that it wants joined share one storage, provided
// that all of them train or none does. Sharded weights come with their storage freed.
[[nodiscard]] std::vector<at::Tensor> allocate_weights(const Workload& workload,
                                                       const SessionSettings& settings,
                                                       at::TensorOptions options);

}  // namespace muond
