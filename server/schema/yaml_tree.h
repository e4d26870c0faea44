#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace muond {

// A YAML document with its aliases copied and its merge keys merged. Scalars stay text: the schema,
// not the parser, decides what they mean.
struct YamlValue {
  enum class Kind : std::uint8_t { kNull, kScalar, kList, kMap };

  Kind kind = Kind::kNull;
  // From 1. For an entry of a map, the line of its key.
  int line = 0;
  // Of an entry of a map. No two entries share one.
  std::string key;
  std::string text;
  std::vector<YamlValue> items;
};

// Throws kInvalid as "SOURCE:LINE: problem". Size, depth and the growth by aliases are bounded.
[[nodiscard]] YamlValue parse_yaml(const std::string& text, const std::string& source);

}  // namespace muond
