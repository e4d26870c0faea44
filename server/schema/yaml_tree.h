#pragma once

#include <algorithm>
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
  // The key of an entry of a map. No two entries share one.
  std::string key;
  std::string text;
  std::vector<YamlValue> items;
  bool is_quoted = false;

  // The entry of a map under `name`; null if there is none, or its value is null.
  [[nodiscard]] const YamlValue* entry(std::string_view name) const {
    const auto found = std::ranges::find(items, name, &YamlValue::key);
    return found == items.end() || found->kind == Kind::kNull ? nullptr : &*found;
  }
};

// Throws kInvalid as "SOURCE:LINE: problem". Size, depth and the growth by aliases are bounded.
[[nodiscard]] YamlValue parse_yaml(const std::string& saved, const std::string& source);

}  // namespace muond
