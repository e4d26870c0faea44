#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

#include "core/base/file.h"

namespace muond {

// The limit on a safetensors header in its reference implementation, and on any other JSON here.
inline constexpr std::int64_t kLargestJsonBytes = 100'000'000;

// Both throw nlohmann's exceptions for what is not JSON, and kInvalid past a limit.
[[nodiscard]] nlohmann::json parse_json_input(std::string_view text);
[[nodiscard]] nlohmann::json read_json_input(const std::string& key, const fs::path& path);

}  // namespace muond
