#pragma once

#include <string>
#include <vector>

#include "common/formats/daemon_home.h"
#include "server/runs/store/run_store.h"

// Each run's record also lies in its folder, as record.json. The folders are the truth, and the
// database is their index.
namespace muond {

void write_record(const DaemonHome& home, const v1::StoredRun& record);

// Where a run's folder lies while it is being removed. The name needs no new inode.
[[nodiscard]] fs::path doomed_folder(const DaemonHome& home, const std::string& id);

// At a daemon's start. Finishes deletions, and takes the newer of each run's two records.
// Returns a warning if the database lacks some runs that have folders, and throws kDamaged if it
// lacks them all.
[[nodiscard]] std::vector<std::string> reconcile_with_folders(const DaemonHome& home,
                                                              RunStore& store);

// Makes the database anew from the run folders, and keeps any earlier one under another name.
// Returns lines that say what it did. No daemon may be serving `home`.
std::vector<std::string> rebuild_database(const DaemonHome& home);

}  // namespace muond
