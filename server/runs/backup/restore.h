#pragma once

#include "server/runs/backup/backups.h"

namespace muond {

// Takes in the runs of a backup that the daemon lacks, each whole or not at all. A restore that was
// cut short goes on with what it had fetched. Throws CallerGone.
[[nodiscard]] v1::RestoreResponse restore(const v1::RestoreRequest& request, const DaemonHome& home,
                                          Backups& backups, Supervisor& supervisor);

}  // namespace muond
