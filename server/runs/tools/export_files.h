#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "common/formats/run_folder.h"
#include "muond/v1/job.pb.h"
#include "server/launch/scratch_folder.h"

namespace muond {

// Adds the run's own tokenizer, chat template and generation and processor configs to an exported
// language model in `folder`. `notes` gets a line for what has gone.
void add_tokenizer(const v1::Job& job, const RunFolder& run, const ScratchFolder& scratch,
                   const std::filesystem::path& folder, std::vector<std::string>& notes);

}  // namespace muond
