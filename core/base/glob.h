#pragma once

#include <string>
#include <vector>

#include "core/base/file.h"

namespace muond {

// The paths that fit a shell pattern, in no order. The part of the pattern that exists is taken
// literally, even if it has brackets. Throws if a folder on the way cannot be listed.
[[nodiscard]] std::vector<fs::path> matches_of(const std::string& pattern);

}  // namespace muond
