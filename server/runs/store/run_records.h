#pragma once

#include <map>
#include <string>
#include <vector>

#include "common/formats/daemon_home.h"
#include "common/formats/run_folder.h"
#include "server/runs/store/run_store.h"

// Each run's record also lies in its folder, as record.json. The folders are the truth, and the
// database is their index.
namespace muond {

void write_record(const RunFolder& folder, const v1::StoredRun& record);
void write_record(const DaemonHome& home, const v1::StoredRun& record);

// Where a run's folder lies while it is being removed. The name needs no new inode.
[[nodiscard]] fs::path doomed_folder(const DaemonHome& home, const std::string& id);

// Makes `folder`, which is whole and on the state folder's file system, that of the record's run,
// in the place of any that the run had. After a crash the run has either folder, whole.
void take_in(const DaemonHome& home, RunStore& store, v1::StoredRun record, const fs::path& folder);

// By id, the folder of each run as it will be once a crash has been mended. It writes nothing.
[[nodiscard]] std::map<std::string, RunFolder> run_folders(const DaemonHome& home);

// The folder's record, or one that is made from its other files.
[[nodiscard]] v1::StoredRun record_in(const RunFolder& folder);

// Finishes what `take_in` had begun before a crash.
void finish_arrivals(const DaemonHome& home, RunStore& store);

// At a daemon's start. Finishes arrivals and deletions, and takes the newer of each run's two
// records. Returns a warning if the database lacks some runs that have folders, and throws kDamaged
// if it lacks them all.
[[nodiscard]] std::vector<std::string> reconcile_with_folders(const DaemonHome& home,
                                                              RunStore& store);

// Makes the database anew from the run folders, and keeps any earlier one under another name.
// Returns lines that say what it did. No daemon may be serving `home`.
std::vector<std::string> rebuild_database(const DaemonHome& home);

}  // namespace muond
