#pragma once

#include "core/session_plan.h"
#include "muond/schedule.h"
#include "muond/v1/job.pb.h"

namespace muond {

// Turns a resolved job into the core's plain structs. No default is decided here.

struct Schedules {
  std::optional<LrSchedule> muon;
  LrSchedule adam;
};

[[nodiscard]] OptimizerSettings optimizer_settings(const v1::Job& job);
[[nodiscard]] SessionSettings session_settings(const v1::Job& job, NsHardware hardware);
[[nodiscard]] Schedules schedules_of(const v1::Job& job);

}  // namespace muond
