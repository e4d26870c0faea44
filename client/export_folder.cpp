#include "client/export_folder.h"

#include <fcntl.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <regex>

#include "common/formats/tokenizer_files.h"
#include "core/base/hash.h"

namespace muond {
namespace {

std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  for (const fs::path& path : fs::directory_iterator(folder)) names.insert(path.filename());
  return names;
}

std::string checksum_of(const fs::path& path) {
  constexpr std::int64_t kChunkBytes = 1 << 20;
  const fs::file_status status = fs::symlink_status(path);
  Hasher digest;
  if (fs::is_directory(status)) {
    for (const std::string& name : names_in(path)) digest.add(name).add(checksum_of(path / name));
  } else if (fs::is_regular_file(status)) {
    const File file(path, O_RDONLY);
    for (std::int64_t offset = 0; offset < file.size(); offset += kChunkBytes)
      digest.add(file.read_at(offset, kChunkBytes));
  }
  return digest.hex();
}

}  // namespace

void write_export_list(const fs::path& folder) {
  nlohmann::json list = nlohmann::json::object();
  for (const std::string& name : names_in(folder)) list[name] = checksum_of(folder / name);
  replace_file(folder / kExportList, list.dump(2) + "\n");
}

FolderSurvey survey_folder(const fs::path& folder) {
  FolderSurvey survey;
  if (!fs::exists(folder)) return survey;
  const fs::path path = folder / kExportList;
  const auto list = nlohmann::json::parse(fs::exists(path) ? read_file(path) : "{}", nullptr,
                                          /*allow_exceptions=*/false);
  for (const std::string& name : names_in(folder)) {
    // An export that was killed may have left its staging folder, which the next one takes over.
    if (name.starts_with(kExportList) && name != kExportList) continue;
    const bool is_listed =
        name == kExportList || (list.contains(name) && list[name] == checksum_of(folder / name));
    (is_listed ? survey.exported : survey.foreign).insert(name);
  }
  return survey;
}

bool is_loaded_with_model(const std::string& name) {
  static const std::regex model(
      R"((adapter_)?(config\.json|model.*\.safetensors(\.index\.json)?))");
  return std::ranges::count(kTokenizerFiles, name) > 0 ||
         std::ranges::count(kModelConfigFiles, name) > 0 || std::regex_match(name, model);
}

}  // namespace muond
