#include "common/process/memory_advice.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <vector>

#include "common/formats/model_kind.h"

namespace muond {

std::string gpu_memory_advice(const v1::Job& job) {
  const v1::Training& training = job.training();
  const bool is_decoder = kind_of(job.model()).is_built_in;
  std::vector<std::string> keys;
  if (is_decoder && !training.activation_checkpointing())
    keys.emplace_back("`training.activation_checkpointing: true`");
  if (!training.has_muon() && !training.optimizer_cpu_offload())
    keys.emplace_back("`training.optimizer_cpu_offload: true`");
  if (training.stats_every() > 0) keys.emplace_back("`training.stats_every: 0`");
  if (job.resources().ranks() > 1 && training.lanes() > job.resources().ranks() &&
      job.resources().partial_sums() != "all")
    keys.emplace_back("`resources.partial_sums: all`");
  if (is_decoder &&
      job.resources().expert_ranks() <
          std::min(job.resources().ranks(), routed_experts(job.model())) &&
      job.resources().ranks() > 1 && job.model().lora().dropout() == 0)
    keys.emplace_back("more `resources.expert_ranks`");
  keys.emplace_back(is_decoder && job.resources().weights() != "sharded"
                        ? "more `resources.ranks`, with `resources.weights: sharded`"
                        : "more `resources.ranks`");
  std::string advice = fmt::format("these need less, and move no bit: {}", fmt::join(keys, "; "));

  keys.clear();
  if (training.lanes() > 2 * job.resources().ranks() && job.resources().weights() == "replicated")
    keys.push_back(
        fmt::format("`training.lanes: {}`, which keeps no partial sums", job.resources().ranks()));
  if (training.micro_batch_size() > 1)
    keys.push_back(
        fmt::format("`training.micro_batch_size` below {}", training.micro_batch_size()));
  if (is_decoder && training.precision() == "fp32") keys.emplace_back("`training.precision: bf16`");
  if (keys.empty()) return advice;
  return fmt::format("{}. In a new run or a fork, so do: {}", advice, fmt::join(keys, "; "));
}

}  // namespace muond
