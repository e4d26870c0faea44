#pragma once

#include "server/runs/tools/explainer.h"

namespace muond {

// The JSON at one of the dashboard's /api/ paths, which docs/monitoring.md lists. `order` is
// the `sort` of /api/runs: a field, with a minus for the highest first. Throws kNotFound.
[[nodiscard]] std::string answer_api(const std::string& path, const std::string& order,
                                     const Supervisor& supervisor, const Explainer& explainer);

}  // namespace muond
