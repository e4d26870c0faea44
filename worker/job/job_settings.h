#pragma once

#include <optional>

#include "core/optim/lr_schedule.h"
#include "core/optim/routing.h"
#include "core/optim/settings.h"
#include "core/session.h"
#include "muond/v1/job.pb.h"

// Turns a resolved job into the optimizer's plain structs. No default is decided here.
namespace muond {

struct Schedules {
  std::optional<LrSchedule> muon;
  LrSchedule adam;
};

[[nodiscard]] OptimizerSettings optimizer_settings(const v1::Job& job);
[[nodiscard]] RoutingSettings routing_settings(const v1::Job& job);
[[nodiscard]] Schedules schedules_of(const v1::Job& job);
[[nodiscard]] Residence residence_of(const v1::Job& job);
[[nodiscard]] Layout layout_of(const v1::Job& job);

}  // namespace muond
