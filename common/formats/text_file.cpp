#include "common/formats/text_file.h"

#include <utf8.h>

#include <algorithm>
#include <fstream>

#include "core/base/fail.h"

namespace muond {

std::string as_utf8(std::string_view text) { return utf8::replace_invalid(text); }

void check_settings_text(std::string_view text, std::string_view source) {
  if (text.size() > kMostSettingsBytes) {
    fail(ErrorKind::kInvalid, "{} is larger than the limit of {} MiB; is it the right file?",
         source, kMostSettingsBytes >> 20);
  }
  const auto* bad =
      std::min(utf8::find_invalid(text.begin(), text.end()), std::ranges::find(text, '\0'));
  if (bad != text.end()) {
    fail(ErrorKind::kInvalid, "{}:{}: this is not UTF-8 text; save the file as UTF-8", source,
         1 + std::count(text.begin(), bad, '\n'));
  }
}

std::string read_settings_text(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(kMostSettingsBytes + 1, '\0');
  if (!file || file.read(text.data(), std::ssize(text)).bad()) {
    fail(ErrorKind::kInvalid, "cannot read {}: {}", path.string(),
         std::generic_category().message(errno));
  }
  text.resize(file.gcount());
  check_settings_text(text, path.native());
  return text;
}

std::string read_settings_file(const fs::path& path) {
  if (!fs::is_regular_file(path))
    fail(ErrorKind::kInvalid, "{} is not a regular file", path.string());
  return read_settings_text(path);
}

}  // namespace muond
