#pragma once

#include <sstream>
#include <string>

namespace muond {

// The words as one text. It serves the code that must build with no library but the standard one.
template <typename... Words>
[[nodiscard]] std::string join_words(const Words&... words) {
  std::ostringstream text;
  (text << ... << words);
  return text.str();
}

}  // namespace muond
