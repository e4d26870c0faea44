#pragma once

#include <filesystem>

#include "server/job/written_job.h"

// What the daemon reads of the folder that `model.from` names. Weights are the worker's to read.
namespace muond {

// Fills in the keys that the folder decides and the job leaves unset. Throws kInvalid.
void read_model_folder(WrittenJob& written);

// Whether the folder's config, or its generation config, has `token` as an end of text.
[[nodiscard]] bool stops_at(const std::filesystem::path& folder, int token);

}  // namespace muond
