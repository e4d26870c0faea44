#pragma once

#include <set>
#include <string>

#include "core/base/file.h"

// What a folder holds of an earlier export, by the list that each export leaves in it.
namespace muond {

inline constexpr const char* kExportList = ".muond-export";

// Lists all that is in `folder`, with checksums.
void write_export_list(const fs::path& folder);

struct FolderSurvey {
  // The names of what is as an export left it, the list included.
  std::set<std::string> exported;
  std::set<std::string> foreign;
};

// Both are empty for a folder that is missing.
[[nodiscard]] FolderSurvey survey_folder(const fs::path& folder);

// Whether `transformers` or `peft` would load a file of this name with a model.
[[nodiscard]] bool is_loaded_with_model(const std::string& name);

}  // namespace muond
