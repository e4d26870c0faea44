#pragma once

#include <c10/core/Device.h>

#include <functional>
#include <optional>
#include <string>

#include "core/base/file.h"

namespace muond {

// Runs `step` under LibTorch's profiler, and writes Chrome's trace format to `file`. Returns what
// kept it from writing that, since a profile is not worth a run.
[[nodiscard]] std::optional<std::string> profile_step(c10::Device device, const fs::path& file,
                                                      const std::function<void()>& step);

}  // namespace muond
