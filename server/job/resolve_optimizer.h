#pragma once

#include "muond/v1/job.pb.h"
#include "server/schema/origins.h"

namespace muond {

// Fills in and checks both groups, their schedules and the routes. Afterwards `training.muon` is
// present exactly if the job uses Muon. Throws kInvalid.
void resolve_optimizer(v1::Training& training, const Origins& origins);

// After the last defaults are filled in: drops `decay_phase_ratio` where there are steps instead.
void keep_one_decay_length(v1::Training& training);

}  // namespace muond
