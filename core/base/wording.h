#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace muond {

// "a, b and 7 more".
[[nodiscard]] inline std::string first_few(std::span<const std::string> items, std::size_t most,
                                           std::string_view separator = ", ") {
  std::string text;
  for (std::size_t i = 0; i < items.size() && i < most; ++i)
    text.append(i > 0 ? separator : "").append(items[i]);
  return items.size() <= most ? text
                              : text + " and " + std::to_string(items.size() - most) + " more";
}

// "1 rank", "2 ranks".
[[nodiscard]] inline std::string counted(std::int64_t count, std::string_view noun) {
  return std::to_string(count).append(" ").append(noun).append(count == 1 ? "" : "s");
}

}  // namespace muond
