#pragma once

#include <optional>
#include <string>

#include "muond/v1/stored_run.pb.h"

// How a run's record changes, apart from any process, file or lock. docs/architecture.md draws the
// states.
namespace muond {

// Queued, or with processes.
[[nodiscard]] inline bool is_live(v1::Run::State state) {
  return state >= v1::Run::queued && state <= v1::Run::pausing;
}

// Adds a warning unless the run has it. The oldest give way to a bound.
void add_warning(v1::Run& run, const std::string& warning);

// Drops the warnings about a rank count that a resume may have changed.
void forget_placement(v1::Run& run);

// Takes the job, and the run's copies of its keys.
void set_job(v1::Run& run, const v1::Job& resolved);

// Moves to a state without processes.
void settle(v1::StoredRun& record, v1::Run::State state);

// A launched run counts as queued while a cluster's scheduler has a `reason` to hold it back.
void apply_waiting(v1::StoredRun& record, const std::string& reason);

// Returns whether the change should outlast the daemon.
bool apply_report(v1::StoredRun& record, const v1::RankReport& report);

// For an attempt that ended as it should.
void apply_outcome(v1::StoredRun& record, const v1::Progress& outcome);

// For one that did not.
void apply_failure(v1::StoredRun& record, const v1::Failure& failure);

}  // namespace muond
