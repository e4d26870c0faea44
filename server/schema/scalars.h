#pragma once

#include <cstdint>
#include <optional>
#include <string>

// What a scalar's text means, once the schema has said which type it should have.
namespace muond {

// Decimal and finite, with an optional exponent and underscores between digits.
[[nodiscard]] std::optional<double> parse_number(const std::string& text);

// A `parse_number` without a fraction, so `1e4` is 10000 and `010` is 10.
[[nodiscard]] std::optional<std::int64_t> parse_integer(const std::string& text);

// true, yes, on and their opposites, in any letter case.
[[nodiscard]] std::optional<bool> parse_switch(const std::string& text);

}  // namespace muond
