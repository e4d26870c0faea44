#pragma once

#include <string>
#include <string_view>
#include <vector>

// Pieces of muonctl's output for people.
namespace muond {

// Writes the controls beyond ASCII as JSON would escape them, so JSON text keeps its meaning.
[[nodiscard]] std::string escaped_controls(std::string_view text);
// Replaces control characters, through which a name or a log could send commands to a terminal.
[[nodiscard]] std::string printable(std::string_view text);
// The same for each line, which it indents and ends.
[[nodiscard]] std::string printable_lines(std::string_view text);

// "1.25M".
[[nodiscard]] std::string with_prefix(double amount);

// "42s", "3m05s", "2h10m".
[[nodiscard]] std::string duration_text(double seconds);

// Left-aligned columns, two spaces apart.
[[nodiscard]] std::string table(const std::vector<std::vector<std::string>>& rows,
                                std::string_view indent = "");

}  // namespace muond
