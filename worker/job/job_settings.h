#pragma once

#include "common/formats/optimizer_keys.h"
#include "core/session_plan.h"
#include "models/lane_runner.h"
#include "muond/schedule.h"
#include "muond/v1/plan.pb.h"

namespace muond {

// Turns a resolved job into the core's plain structs. No default is decided here.

struct Schedules {
  std::optional<LrSchedule> muon;
  LrSchedule adam;
};

[[nodiscard]] Lanes lanes_of(const v1::Job& job);
// A run that has lost a host has fewer `ranks` than its job names.
[[nodiscard]] ExpertPlaces expert_places(const v1::Job& job, const Workload& workload, int ranks);
[[nodiscard]] SessionSettings session_settings(const v1::Job& job, const Workload& workload,
                                               const v1::Placement& placement, int ranks,
                                               NsHardware hardware);
[[nodiscard]] Schedules schedules_of(const v1::Job& job);

}  // namespace muond
