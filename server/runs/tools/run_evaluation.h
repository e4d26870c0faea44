#pragma once

#include "server/runs/intake/preparer.h"

namespace muond {

// Moves a helper's job to the CPU, unless the daemon's host has a GPU that is sure to be free.
// Returns whether it did.
[[nodiscard]] bool leave_busy_gpus(v1::Job& job, const v1::Slots& slots);

// Answers EvaluateRun. `slots` are the daemon's: a GPU job is scored on a GPU only while all are
// free, so that it never takes memory from a run.
[[nodiscard]] v1::Evaluation evaluate_run(const v1::EvaluateRunRequest& request, const v1::Run& run,
                                          const v1::Slots& slots, const DaemonHome& home,
                                          const Admission& admission, const ModelHelper& helper);

}  // namespace muond
