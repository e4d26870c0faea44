#pragma once

#include <filesystem>

#include "server/job/written_job.h"

// What the daemon reads of the folder that `model.from` names. Weights are the worker's to read.
namespace muond {

// Fills in the keys that the folder decides and the job leaves unset. Throws kInvalid.
void read_model_folder(WrittenJob& written);

// Whether the folder's config, or its generation config, has `token` as an end of text.
[[nodiscard]] bool stops_at(const std::filesystem::path& folder, int token);

// If `model.from` is an adapter's folder, moves it to `model.lora.from`, and puts the base that it
// names in its place. That may be a name on the Hub. Returns whether it did.
bool put_base_under_adapter(WrittenJob& written);

}  // namespace muond
