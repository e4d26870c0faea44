#pragma once

#include "muond/schedule.h"
#include "muond/settings.h"

namespace muond {

// What the daemon checks of a job, for the installed library. The ranges are generated from
// job.proto. Each throws kInvalid, naming the setting's key and its value.

void check_settings(const OptimizerSettings& settings, const RoutingSettings& routing);
void check_specs(const std::vector<ParameterSpec>& specs);
void check_schedule(const LrSchedule& schedule);
void check_rate(const char* name, double rate);

}  // namespace muond
