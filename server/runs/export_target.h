#pragma once

#include <vector>

#include "core/base/file.h"
#include "muond/v1/stored_run.pb.h"

namespace muond {

// Throws kRefused for a folder in which an export of run `id` would replace a file that it, or any
// run that is not finished, reads.
void check_export_target(const fs::path& folder, const std::string& id,
                         const std::vector<v1::StoredRun>& records);

}  // namespace muond
