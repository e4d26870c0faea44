#pragma once

#include <vector>

#include "common/formats/daemon_home.h"
#include "muond/v1/stored_run.pb.h"

namespace muond {

// Removes the cached tokens that none of `records` names: those of the `deleted` jobs, unless they
// were used in the last half hour, and others a week after their last use, since a job may be
// tokenized ahead. It never fails.
void remove_unused_tokens(const DaemonHome& home, const std::vector<v1::StoredRun>& records,
                          const std::vector<v1::Job>& deleted);

}  // namespace muond
