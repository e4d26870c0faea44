#pragma once

#include <functional>

#include "common/formats/run_folder.h"
#include "muond/v1/stored_run.pb.h"

// What backups and trackers have of a run. It lies beside the record and not in it, so that telling
// of a copy is no change that would call for another. A file that cannot be read or written tells
// nothing, which at worst makes work be done again. Thread-safe.
namespace muond {

void change_backup_state(const RunFolder& folder, const std::string& url,
                         const std::function<void(v1::BackupState&)>& change);

[[nodiscard]] v1::BackupState backup_state(const RunFolder& folder, const std::string& url);

[[nodiscard]] v1::TrackerState tracker_state(const RunFolder& folder, const std::string& name);
void set_tracker_problem(const RunFolder& folder, const std::string& name,
                         const std::string& problem);

// What a tracker's `ending` is once it has all of this run. Empty for a live one.
[[nodiscard]] std::string ending_of(const v1::StoredRun& record);

// Fills in the run's `backups` and `trackers`, and warns of their problems.
void add_outside_states(const v1::StoredRun& record, v1::Run& run);

}  // namespace muond
