#pragma once

#include "server/runs/supervisor.h"

namespace muond {

// Every run of a sweep has its id under this label.
inline constexpr const char* kSweepLabel = "sweep";

// Throws kNotFound.
[[nodiscard]] v1::Sweep rank_sweep(const std::string& id, const Supervisor& supervisor);

}  // namespace muond
