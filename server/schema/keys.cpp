#include "server/schema/keys.h"

#include <absl/strings/ascii.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "server/schema/origins.h"

namespace muond {
namespace {

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      const std::size_t replace = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replace, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

bool is_mistaken_for(const Field& field, std::string_view name) {
  return std::ranges::count(key_of(field).mistaken_for(), name) > 0;
}

void find_elsewhere(const Block& block, const std::string& path, std::string_view name,
                    std::vector<std::string>& found) {
  for (const Field* field : fields_of(block)) {
    if (key_of(*field).pasted()) continue;
    const std::string key = child_key(path, field->name());
    if (field->name() == name || is_mistaken_for(*field, name)) found.push_back(key);
    if (is_block(*field)) find_elsewhere(*field->message_type(), key, name, found);
  }
}

}  // namespace

std::vector<const Field*> fields_of(const Block& block) {
  std::vector<const Field*> fields;
  fields.reserve(block.field_count());
  for (int index = 0; index < block.field_count(); ++index) fields.push_back(block.field(index));
  return fields;
}

const Field* find_key(const Block& block, std::string_view name) {
  if (name.empty()) return nullptr;
  for (const Field* field : fields_of(block)) {
    if (field->name() == name || (!name.empty() && key_of(*field).alias() == name)) return field;
  }
  return nullptr;
}

bool is_block(const Field& field) {
  return field.message_type() != nullptr && !field.is_map() &&
         field.message_type()->file()->package() == field.file()->package();
}

std::string describe_bounds(const v1::Key& key) {
  std::vector<std::string> parts;
  if (key.has_min()) parts.push_back(fmt::format("at least {}", key.min()));
  if (key.has_above()) parts.push_back(fmt::format("above {}", key.above()));
  if (key.has_max()) parts.push_back(fmt::format("at most {}", key.max()));
  if (key.has_below()) parts.push_back(fmt::format("below {}", key.below()));
  return fmt::format("{}", fmt::join(parts, " and "));
}

std::string closest_word(std::string_view typed, const std::vector<std::string>& words) {
  const std::string lower = absl::AsciiStrToLower(std::string(typed));
  std::size_t least = std::min<std::size_t>(3, 1 + (lower.size() + 1) / 3);
  std::string closest;
  for (const std::string& word : words) {
    if (const std::size_t distance = edit_distance(lower, word); distance < least) {
      least = distance;
      closest = word;
    }
  }
  return closest;
}

std::string suggest_key(const Block& root, const Block& block, std::string_view name) {
  std::vector<std::string> names;
  for (const Field* field : fields_of(block)) {
    names.emplace_back(field->name());
    if (is_mistaken_for(*field, name)) return fmt::format("here it is called {}", names.back());
  }
  if (const std::string word = closest_word(name, names); !word.empty()) {
    return fmt::format("did you mean {}?", word);
  }
  std::vector<std::string> elsewhere;
  find_elsewhere(root, "", name, elsewhere);
  if (!elsewhere.empty()) return fmt::format("did you mean {}?", fmt::join(elsewhere, " or "));
  if (name.find('.') != std::string_view::npos) return "write each part as a block of its own";
  return fmt::format("the keys here are {}", fmt::join(names, ", "));
}

}  // namespace muond
