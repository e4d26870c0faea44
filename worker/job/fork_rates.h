#pragma once

#include "muond/schedule.h"
#include "muond/v1/checkpoint.pb.h"

namespace muond {

// Gives a group's schedule a ramp from its parent's rate, where it would otherwise jump. A group
// whose `lr` the fork changes takes that rate at once.
void join_parents_rates(v1::Job& job, const v1::Manifest& parent);

// Whether the rates of the step after `step` differ by more than `factor`. A slope is no jump.
[[nodiscard]] bool jumps(const LrSchedule& before, const LrSchedule& now, std::int64_t step,
                         double factor);

// Whether two schedules are equal but for their ramps.
[[nodiscard]] bool has_same_shape(v1::Schedule a, v1::Schedule b);

}  // namespace muond
