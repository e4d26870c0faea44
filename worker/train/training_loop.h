#pragma once

#include "common/run_folder.h"
#include "worker/train/daemon_link.h"

namespace muond {

// Makes SIGUSR1, to any rank or to mpirun, ask for a checkpoint.
void save_on_sigusr1();

// Runs this rank's part of an attempt: from the newest good checkpoint until the last step or a
// pause, and then through a final save. It joins the MPI world, so call it once per process.
void run_attempt(const RunFolder& folder, const v1::Attempt& attempt, DaemonLink& link);

}  // namespace muond
