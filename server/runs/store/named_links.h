#pragma once

#include "common/formats/daemon_home.h"
#include "muond/v1/run.pb.h"

// TensorBoard calls a run by its folder, so `tensorboard/` in the state folder has a link to each
// run's events, under the run's name. The links are a convenience: a failure here is only logged,
// and each start of the daemon makes those that are missing.
namespace muond {

void add_named_link(const DaemonHome& home, const v1::Run& run);
void remove_named_link(const DaemonHome& home, const v1::Run& run);

}  // namespace muond
