#pragma once

#include <vector>

#include "common/formats/daemon_home.h"
#include "muond/v1/stored_run.pb.h"

namespace muond {

// Throws kRefused for a folder in which an export of run `id` would replace a file that it, or any
// run that has not succeeded, reads.
void check_export_target(const DaemonHome& home, const fs::path& folder, const std::string& id,
                         const std::vector<v1::StoredRun>& records);

}  // namespace muond
