#pragma once

#include <optional>
#include <string>

#include "muond/v1/plan.pb.h"
#include "muond/v1/stored_run.pb.h"

// How a run's record changes, apart from any process, file or lock. docs/architecture.md draws the
// states.
namespace muond {

// Queued, or with processes.
[[nodiscard]] inline bool is_live(v1::Run::State state) {
  return state >= v1::Run::queued && state <= v1::Run::pausing;
}

// Adds a warning unless the run has it. Beyond 100 warnings, the oldest is dropped.
void add_warning(v1::Run& run, const std::string& warning);

// Adds a warning that holds only for the run's present device and rank count.
void add_placement_warning(v1::StoredRun& record, const std::string& warning);

// Takes the plan's job and notes, and drops the warnings about an earlier placement.
void take_plan(v1::StoredRun& record, const v1::Plan& plan);

// Moves to a state without processes.
void settle(v1::StoredRun& record, v1::Run::State state);

// For a run that was live in `original` when its record was copied. Its processes are not the
// copy's.
void pause_in_copy(v1::StoredRun& record, const std::string& original);

// A launched run counts as queued while a cluster's scheduler has a `reason` to hold it back.
void apply_waiting(v1::StoredRun& record, const std::string& reason);

// Notes a committed checkpoint. One of a later step than any before is progress, which starts the
// counts of restarts and setbacks again.
void apply_checkpoint(v1::StoredRun& record, const v1::Checkpoint& checkpoint);

// How long a run that `apply_failure` has queued again should stay there.
[[nodiscard]] double back_off_seconds(const v1::StoredRun& record);

// Returns whether the change is worth writing to the database.
bool apply_report(v1::StoredRun& record, const v1::RankReport& report);

// For an attempt that ended as it should.
void apply_outcome(v1::StoredRun& record, const v1::Progress& outcome);

// For an attempt that did not.
void apply_failure(v1::StoredRun& record, const v1::Failure& failure);

}  // namespace muond
