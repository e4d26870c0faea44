#pragma once

#include "server/runs/scheduling/supervisor.h"

namespace muond {

// The JSON at one of the dashboard's /api/ paths, which docs/monitoring.md lists. Throws kNotFound.
[[nodiscard]] std::string answer_api(const std::string& path, const Supervisor& supervisor);

}  // namespace muond
