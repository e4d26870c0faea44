#pragma once

#include <memory>

#include "common/formats/run_folder.h"
#include "muond/v1/config.pb.h"
#include "server/launch/launcher.h"
#include "server/slurm/slurm_queue.h"

namespace muond {

// Runs an attempt as a Slurm job, which batch_job.h carries out. Its references outlive it.
[[nodiscard]] std::unique_ptr<Launcher> make_slurm_launcher(const v1::Slurm& config,
                                                            const v1::StoredRun& record,
                                                            RunFolder folder, SlurmQueue& queue,
                                                            Children& children);

}  // namespace muond
