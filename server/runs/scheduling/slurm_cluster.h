#pragma once

#include "server/runs/scheduling/cluster.h"

namespace muond {

// Gives each attempt to Slurm as a job. Its references outlive it.
[[nodiscard]] std::unique_ptr<Cluster> make_slurm_cluster(const v1::Slurm& config,
                                                          Children& children);

}  // namespace muond
