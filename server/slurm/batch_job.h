#pragma once

#include "common/formats/run_folder.h"

namespace muond {

// The first process of an attempt's Slurm job. It writes into attempt.json where Slurm has put the
// ranks and becomes the only rank, or mpirun, which passes Slurm's warning of the time limit on to
// them. It needs no daemon, and returns only if the attempt is not to run, having said why.
void run_batch_job(const RunFolder& folder, int attempt_number);

}  // namespace muond
