#pragma once

#include "common/formats/run_folder.h"
#include "muond/v1/run.pb.h"

namespace muond {

// Sets `diverged` for a run that has just ended, by its metrics, and warns of a loss that has
// grown.
void judge_divergence(v1::Run& run, const RunFolder& folder);

}  // namespace muond
