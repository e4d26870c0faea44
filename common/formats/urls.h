#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace muond {

// SCHEME://REST.
[[nodiscard]] bool is_url(std::string_view text);

// The path of a `file://` URL, and any other text as it is.
[[nodiscard]] std::string without_file_scheme(const std::string& text);

// Why a URL may not be written into a job, a config or a log. The reason does not repeat it.
[[nodiscard]] std::optional<std::string> url_problem(std::string_view url);

}  // namespace muond
