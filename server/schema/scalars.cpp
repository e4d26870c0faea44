#include "server/schema/scalars.h"

#include <absl/strings/ascii.h>

#include <charconv>
#include <cmath>

namespace muond {
namespace {

template <typename Number>
std::optional<Number> parse_whole_text(std::string text) {
  absl::StripAsciiWhitespace(&text);
  if (text.starts_with('_')) return std::nullopt;
  std::erase(text, '_');
  if (text.starts_with('+')) text.erase(0, 1);
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

}  // namespace

std::optional<double> parse_number(const std::string& text) {
  const std::optional<double> number = parse_whole_text<double>(text);
  return number && std::isfinite(*number) ? number : std::nullopt;
}

std::optional<std::int64_t> parse_integer(const std::string& text) {
  if (const auto exact = parse_whole_text<std::int64_t>(text)) return exact;
  constexpr double kLargestExact = 0x1p53;
  const std::optional<double> number = parse_number(text);
  if (!number || *number != std::trunc(*number) || std::abs(*number) > kLargestExact) {
    return std::nullopt;
  }
  return static_cast<std::int64_t>(*number);
}

std::optional<bool> parse_switch(const std::string& text) {
  const std::string word = absl::AsciiStrToLower(text);
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  return std::nullopt;
}

}  // namespace muond
