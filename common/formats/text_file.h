#pragma once

#include <string>
#include <string_view>

#include "core/base/file.h"

namespace muond {

// The limit on a job file and on the daemon's config.
inline constexpr std::size_t kMostSettingsBytes = std::size_t{1} << 20;

// `text`, with U+FFFD for whatever is not UTF-8, which a protobuf string must be.
[[nodiscard]] std::string as_utf8(std::string_view text);

// Throws kInvalid, naming `source`, for text that is too long or not UTF-8.
void check_settings_text(std::string_view text, std::string_view source);

// Reads and checks a file or a pipe, stopping at the limit. Throws kInvalid.
[[nodiscard]] std::string read_settings_text(const fs::path& path);

// The same for a file that the daemon comes upon, where waiting for a pipe's writer would hang it.
[[nodiscard]] std::string read_settings_file(const fs::path& path);

}  // namespace muond
