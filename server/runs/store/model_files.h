#pragma once

#include "common/formats/run_folder.h"
#include "core/base/file.h"
#include "muond/v1/job.pb.h"

namespace muond {

// Gives a language model's run its own tokenizer and configs, where it has none yet. The tokenizer
// is the one that made the job's tokens. What the job's tokens do not settle comes from `earlier`,
// if that run has it, and else from the folders that the job names.
void keep_model_files(const v1::Job& job, const RunFolder& folder,
                      const RunFolder* earlier = nullptr);

// Copies a file or a folder. With `links`, the files are shared where the file system allows it.
// Throws CallerGone.
void copy_durably(const fs::path& from, const fs::path& to, bool links = false);

}  // namespace muond
