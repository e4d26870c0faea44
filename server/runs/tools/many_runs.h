#pragma once

#include "server/runs/scheduling/supervisor.h"

// The rules for several runs at once, which muonctl, Python and the dashboard all get from here.
// coordinator.proto states them.
namespace muond {

[[nodiscard]] v1::ListRunsResponse list_runs(const Supervisor& supervisor,
                                             const v1::ListRunsRequest& request);

v1::RunsResponse pause_runs(Supervisor& supervisor, const v1::RunsRequest& request);
v1::RunsResponse cancel_runs(Supervisor& supervisor, const v1::RunsRequest& request);
v1::RunsResponse delete_runs(Supervisor& supervisor, const v1::RunsRequest& request);

}  // namespace muond
