#include "client/text.h"

#include <absl/strings/str_replace.h>
#include <fmt/format.h>
#include <utf8.h>

#include <algorithm>
#include <cmath>
#include <map>

namespace muond {
namespace {

// The columns that a terminal gives the text, as fmt reckons them when it pads.
std::size_t width_of(const std::string& text) {
  const std::size_t room = 2 * text.size();
  return room + text.size() - fmt::formatted_size("{:{}}", text, room);
}

}  // namespace

std::string escaped_controls(std::string_view text) {
  static const auto escapes = [] {
    std::map<std::string, std::string> all;
    // The controls of Latin-1, and those that turn the direction of the text or end a line.
    for (const auto& [first, last] : {std::pair{0x80, 0x9f},
                                      {0x61c, 0x61c},
                                      {0x200e, 0x200f},
                                      {0x2028, 0x202e},
                                      {0x2066, 0x2069}}) {
      for (int code = first; code <= last; ++code) {
        all[utf8::utf32to8(std::u32string(1, code))] = fmt::format("\\u{:04x}", code);
      }
    }
    return all;
  }();
  const bool may_have_one = text.find_first_of("\xc2\xd8\xe2") != std::string_view::npos;
  return may_have_one ? absl::StrReplaceAll(std::string(text), escapes) : std::string(text);
}

std::string printable(std::string_view text) {
  std::string clean = escaped_controls(text);
  std::ranges::replace_if(clean, [](unsigned char c) { return c < ' ' || c == 0x7f; }, ' ');
  return clean;
}

std::string printable_lines(std::string_view text) {
  std::string lines;
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    lines += "  " + printable(line) + "\n";
    text.remove_prefix(std::min(text.size(), line.size() + 1));
  }
  return lines;
}

std::string with_prefix(double amount) {
  for (const char* prefix : {"", "k", "M", "G", "T"}) {
    if (amount < 999.5) return fmt::format("{:.3g}{}", amount, prefix);
    amount /= 1000;
  }
  return fmt::format("{:.3g}P", amount);
}

std::string duration_text(double seconds) {
  const long whole = std::lround(seconds);
  if (whole < 60) return fmt::format("{}s", whole);
  if (whole < 3600) return fmt::format("{}m{:02}s", whole / 60, whole % 60);
  return fmt::format("{}h{:02}m", whole / 3600, whole / 60 % 60);
}

std::string table(const std::vector<std::vector<std::string>>& rows, std::string_view indent) {
  std::vector<std::size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], width_of(printable(row[i])));
  }
  std::string text;
  for (const auto& row : rows) {
    std::string line(indent);
    for (std::size_t i = 0; i < row.size(); ++i) {
      line += fmt::format("{:{}}  ", printable(row[i]), widths[i]);
    }
    text += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  }
  return text;
}

}  // namespace muond
