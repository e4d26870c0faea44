#pragma once

#include <optional>
#include <string>

#include "common/formats/run_folder.h"

namespace muond {

// A warning, if each of the last losses up to `step` lies a quarter above the first. Several
// are taken, so that a noisy batch decides nothing.
[[nodiscard]] std::optional<std::string> divergence_of(const RunFolder& folder, std::int64_t step);

}  // namespace muond
