#pragma once

#include "server/runs/scheduling/supervisor.h"

namespace muond {

// Writes a state folder at `target` that shares no file with `home`. It appears whole or not at
// all. Live runs go on, and are paused in the copy at their newest checkpoint. Throws CallerGone.
v1::BackupResponse back_up(const DaemonHome& home, const Supervisor& supervisor,
                           const fs::path& target);

}  // namespace muond
