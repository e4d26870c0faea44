#pragma once

#include "server/runs/scheduling/supervisor.h"

namespace muond {

// Every run of a sweep has its id under this label.
inline constexpr const char* kSweepLabel = "sweep";

// Whether `Intake::sweep` has made runs under this id, and not only a user's label.
[[nodiscard]] bool is_a_sweep(const std::string& id, const Supervisor& supervisor);

// Throws kNotFound.
[[nodiscard]] v1::Sweep rank_sweep(const std::string& id, const Supervisor& supervisor);

}  // namespace muond
