#pragma once

#include <optional>
#include <string>
#include <vector>

#include "muond/v1/config.pb.h"
#include "muond/v1/plan.pb.h"
#include "muond/v1/stored_run.pb.h"

// What a run's job asks Slurm for.
namespace muond {

// Spread evenly over as few nodes as hold them.
[[nodiscard]] int gpu_ranks_per_node(const v1::Slurm& config, int ranks);

// The arguments of sbatch for its tasks, CPUs and GPUs.
[[nodiscard]] std::vector<std::string> sbatch_resources(const v1::Slurm& config,
                                                        const v1::Resources& resources);

// The host memory of the fullest rank, with a margin. 0 for a model whose needs the plan cannot
// see.
[[nodiscard]] std::int64_t rank_bytes_to_ask_for(const v1::Plan& plan);

// The argument for that memory, unless it is 0, or the config or the environment asks for some.
[[nodiscard]] std::optional<std::string> sbatch_memory(const v1::Slurm& config,
                                                       const v1::StoredRun& record);

// Whether a pending job's reason is a limit on its own memory. One on all jobs of a user or an
// account passes as the others end.
[[nodiscard]] bool is_lasting_memory_limit(std::string_view reason);

}  // namespace muond
