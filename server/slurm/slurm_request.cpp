#include "server/slurm/slurm_request.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/formats/daemon_home.h"
#include "common/formats/model_kind.h"

namespace muond {
namespace {

// docs/cluster.md states these.
constexpr double kMargin = 1.5;
constexpr std::int64_t kIdleCpuRankBytes = std::int64_t{1} << 30;
constexpr std::int64_t kIdleGpuRankBytes = std::int64_t{8} << 30;
// While a source's conversations are packed.
constexpr std::int64_t kBytesPerConversation = 200;

}  // namespace

int gpu_ranks_per_node(const v1::Slurm& config, int ranks) {
  const int most = std::max(1, config.gpus_per_node());
  const int nodes = (ranks + most - 1) / most;
  return (ranks + nodes - 1) / nodes;
}

std::vector<std::string> sbatch_resources(const v1::Slurm& config, const v1::Resources& resources) {
  const int ranks = resources.ranks();
  std::vector<std::string> words{fmt::format("--ntasks={}", ranks),
                                 fmt::format("--cpus-per-task={}", resources.threads_per_rank())};
  if (resources.device() != "cuda") return words;
  // GPUs are asked for by node, since GPUs that are tied to tasks would be hidden from all but one
  // of mpirun's ranks.
  const int per_node = gpu_ranks_per_node(config, ranks);
  words.insert(words.end(), {fmt::format("--nodes={}", (ranks + per_node - 1) / per_node),
                             fmt::format("--ntasks-per-node={}", per_node),
                             fmt::format("--gres=gpu:{}", per_node)});
  return words;
}

std::int64_t rank_bytes_to_ask_for(const v1::Plan& plan) {
  const v1::Job& job = plan.job();
  if (!kind_of(job.model()).is_built_in || plan.ranks().empty()) return 0;
  const bool on_gpus = job.resources().device() == "cuda";
  // A GPU rank's host holds a save's snapshot, and any offloaded state. A snapshot has the frozen
  // weights in FP32 too.
  const std::int64_t frozen = 4 * plan.parameter_count() / plan.ranks_size();
  const std::int64_t copies = job.training().optimizer_cpu_offload() ? 3 : 1;
  std::int64_t most = 0;
  for (const v1::RankPlan& rank : plan.ranks())
    most = std::max(most, on_gpus ? copies * rank.state_bytes() + frozen : rank.memory_bytes());
  for (const v1::ConversationsPlan& source : plan.conversations())
    most += (source.conversations() + source.dropped()) * kBytesPerConversation;
  return static_cast<std::int64_t>(kMargin * static_cast<double>(most)) +
         (on_gpus ? kIdleGpuRankBytes : kIdleCpuRankBytes);
}

bool is_lasting_memory_limit(std::string_view reason) {
  return reason.find("MaxMem") != std::string_view::npos && !reason.ends_with("PerUser") &&
         !reason.ends_with("PerAccount");
}

std::optional<std::string> sbatch_memory(const v1::Slurm& config, const v1::StoredRun& record) {
  const auto sets_memory = [](const std::string& word) {
    return word.starts_with("--mem") && !word.starts_with("--mem-bind");
  };
  constexpr std::array kVariables{"SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU",
                                  "SBATCH_MEM_PER_GPU"};
  if (record.slurm_rank_bytes() == 0 || std::ranges::any_of(config.sbatch_args(), sets_memory) ||
      std::ranges::any_of(kVariables,
                          [](auto name) { return environment_variable(name).has_value(); }))
    return std::nullopt;
  const std::int64_t per_cpu =
      record.slurm_rank_bytes() / record.run().job().resources().threads_per_rank();
  return fmt::format("--mem-per-cpu={}M", (per_cpu >> 20) + 1);
}

}  // namespace muond
