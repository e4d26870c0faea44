#pragma once

#include "server/runs/scheduling/supervisor.h"

namespace muond {

// What /metrics answers. Only runs that have workers have series, so old runs never add up.
[[nodiscard]] std::string prometheus_text(const Supervisor& supervisor);

}  // namespace muond
