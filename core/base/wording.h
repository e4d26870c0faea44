#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <span>
#include <string>

namespace muond {

// "a, b and 7 more".
[[nodiscard]] inline std::string first_few(std::span<const std::string> items, std::size_t most,
                                           std::string_view separator = ", ") {
  const std::string text =
      fmt::format("{}", fmt::join(items.first(std::min(most, items.size())), separator));
  return items.size() <= most ? text : fmt::format("{} and {} more", text, items.size() - most);
}

// "1 rank", "2 ranks".
[[nodiscard]] inline std::string counted(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace muond
