#include "models/data/json_input.h"

#include "core/base/fail.h"
#include "models/data/input_file.h"

namespace muond {
namespace {

using Json = nlohmann::json;

// The library copies and prints values by recursion, so deep nesting would overflow the stack.
constexpr int kDeepestNesting = 64;

void check_depth(const Json& value, int depth) {
  if (depth > kDeepestNesting)
    fail(ErrorKind::kInvalid, "it is nested more than {} deep", kDeepestNesting);
  if (!value.is_structured()) return;
  for (const Json& item : value) check_depth(item, depth + 1);
}

}  // namespace

Json parse_json_input(std::string_view text) {
  Json value = Json::parse(text);
  check_depth(value, 0);
  return value;
}

Json read_json_input(const std::string& key, const fs::path& path) {
  const InputFile file(key, path);
  if (file.size() > kLargestJsonBytes)
    refuse_key(key, "{} is over the limit of {} bytes", path.string(), kLargestJsonBytes);
  const std::string text = file.read(0, file.size());
  try {
    return parse_json_input(text);
  } catch (const Error& error) {
    refuse_key(key, "{} is damaged: {}", path.string(), error.what());
  }
}

}  // namespace muond
