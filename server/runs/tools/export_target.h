#pragma once

#include <vector>

#include "common/formats/daemon_home.h"
#include "muond/v1/coordinator.pb.h"
#include "muond/v1/stored_run.pb.h"

namespace muond {

// Both throw kRefused.
void refuse_inside_home(const DaemonHome& home, const fs::path& folder);
// For a folder that any run reads from. One that has succeeded still needs its model, to be
// exported, evaluated or forked.
void check_export_target(const DaemonHome& home, const v1::ExportRunRequest& request,
                         const std::vector<v1::StoredRun>& records);

}  // namespace muond
