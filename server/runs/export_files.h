#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "muond/v1/job.pb.h"

namespace muond {

// Adds the tokenizer, the chat template and the generation config to an exported language model in
// `folder`. `notes` gets a line for what has gone.
void add_tokenizer(const v1::Job& job, const std::filesystem::path& folder,
                   std::vector<std::string>& notes);

}  // namespace muond
