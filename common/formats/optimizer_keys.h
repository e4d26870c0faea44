#pragma once

#include "muond/settings.h"
#include "muond/v1/job.pb.h"

// The core's settings, from a resolved job. No default is decided here.
namespace muond {

[[nodiscard]] OptimizerSettings optimizer_settings(const v1::Job& job);
[[nodiscard]] RoutingSettings routing_settings(const v1::Job& job);
[[nodiscard]] RouteRule route_rule(const v1::Route& route);

}  // namespace muond
