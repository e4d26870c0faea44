#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "common/formats/run_folder.h"
#include "muond/v1/job.pb.h"

namespace muond {

// Adds the tokenizer, the chat template and the generation config to an exported language model in
// `folder`. `notes` gets a line for what has gone.
void add_tokenizer(const v1::Job& job, const RunFolder& run, const std::filesystem::path& folder,
                   std::vector<std::string>& notes);

}  // namespace muond
