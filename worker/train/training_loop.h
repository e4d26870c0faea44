#pragma once

#include "common/formats/run_folder.h"
#include "worker/report/daemon_link.h"
#include "worker/train/world.h"

namespace muond {

// Runs this rank's part of an attempt: from the newest good checkpoint until the last step or a
// pause, and then through a final save. It joins the other ranks, so call it once per process.
void run_attempt(const RunFolder& folder, const v1::Attempt& attempt, DaemonLink& link,
                 World& world);

}  // namespace muond
