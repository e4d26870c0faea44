#include "server/runs/intake/admission.h"

#include <sys/sysinfo.h>

#include <cmath>

#include "common/formats/model_kind.h"
#include "common/process/memory_advice.h"
#include "core/base/fail.h"
#include "core/base/parts.h"
#include "core/base/wording.h"
#include "server/launch/hosts.h"
#include "server/launch/mpirun.h"

namespace muond {
namespace {

constexpr double kBytesPerIdleRank = 100e6;
// CUDA's context and the libraries' workspaces, which lie outside PyTorch's allocator.
constexpr double kBytesPerIdleGpu = 1e9;
// A plan may be too high by a fifth.
constexpr double kLeastShareNeeded = 0.8;

double host_bytes() {
  struct sysinfo system{};
  sysinfo(&system);
  return static_cast<double>(system.totalram + system.totalswap) * system.mem_unit;
}

void check_host_memory(const v1::Plan& plan, const Origins& origins) {
  const double has = host_bytes();
  double needs = 0;
  for (const v1::RankPlan& rank : plan.ranks()) {
    needs += kBytesPerIdleRank + static_cast<double>(rank.memory_bytes());
  }
  if (kLeastShareNeeded * needs <= has) return;
  origins.refuse("model",
                 "{} parameters on {} need about {:.1f} GB, and this host has {:.1f} GB; `muonctl "
                 "plan` shows what `resources.weights: sharded` saves",
                 plan.parameter_count(), counted(plan.ranks_size(), "rank"), needs / 1e9,
                 has / 1e9);
}

double gpu_bytes_needed(const v1::Plan& plan) {
  return kBytesPerIdleGpu +
         static_cast<double>(
             std::ranges::max(plan.ranks(), {}, &v1::RankPlan::memory_bytes).memory_bytes());
}

std::string describe_gpu_shortage(const v1::Plan& plan, double has) {
  return fmt::format("a rank needs about {:.1f} GB on its GPU, which has {:.1f} GB; {}",
                     gpu_bytes_needed(plan) / 1e9, has / 1e9, gpu_memory_advice(plan.job()));
}

}  // namespace

Admission::Admission(v1::DaemonConfig config, v1::HostReport found, Children& children)
    : config_(std::move(config)),
      found_(std::move(found)),
      children_(children),
      cluster_(std::move(make_clusters(config_, children).front())),
      capacity_(cluster_->capacity()) {
  if (gpus() == 0) capacity_.gpu_bytes = HUGE_VAL;
}

ResolvedJob Admission::resolve(const WrittenJob& written) const {
  ResolvedJob resolved = resolve_job(written, gpus() > 0);
  if (resolved.device_was_auto && gpus() == 0 && found_.has_cuda() &&
      !found_.gpu_problem().empty()) {
    resolved.origins.refuse(
        "resources.device",
        "is auto, and this host's GPUs cannot be used: {}. Mend that and run `muonctl shutdown`, "
        "so that a new daemon looks again, or set `resources.device: cpu`",
        found_.gpu_problem());
  }
  resolved.placement = place(resolved.job.resources());
  return resolved;
}

v1::Placement Admission::place(const v1::Resources& resources) const {
  const bool on_gpus = resources.device() == "cuda";
  const int ranks = resources.ranks();
  v1::Placement placement;
  if (on_gpus && std::isfinite(capacity_.gpu_bytes))
    placement.set_memory_bytes(std::llround(std::max(1.0, capacity_.gpu_bytes - kBytesPerIdleGpu)));
  for (const int count : cluster_->ranks_by_host(
           {.ranks = ranks, .threads = resources.threads_per_rank(), .gpu = on_gpus}))
    placement.add_ranks_by_host(count);
  if (on_gpus || !capacity_.starts_from_here) return placement;
  // Other hosts are taken to have this one's memory.
  const int together =
      placement.ranks_by_host().empty() ? ranks : std::ranges::max(placement.ranks_by_host());
  placement.set_memory_bytes(
      std::llround(std::max(1.0, host_bytes() / together - kBytesPerIdleRank)));
  return placement;
}

std::string Admission::check_mpi() const { return check_mpirun(config_, children_); }

void Admission::check_ranks(const ResolvedJob& resolved) const {
  const v1::Resources& resources = resolved.job.resources();
  if (resources.device() == "cuda" && gpus() == 0) {
    std::string reason = found_.gpu_problem().empty() ? "no host shows one" : found_.gpu_problem();
    if (!capacity_.why_no_gpus.empty()) reason = capacity_.why_no_gpus;
    resolved.origins.refuse("resources.device",
                            "cuda needs a GPU, and this daemon has none: {}; use `device: cpu`",
                            reason);
  }
  if (resources.device() == "cuda" && resources.ranks() > gpus()) {
    resolved.origins.refuse("resources.ranks", "each of {} needs a GPU, and this daemon has {}",
                            counted(resources.ranks(), "rank"), gpus());
  }
  // A cluster's nodes may have an MPI that this host lacks.
  if (resources.ranks() == 1 || !capacity_.starts_from_here) return;
  try {
    check_mpi();
  } catch (const Error& error) {
    resolved.origins.refuse("resources.ranks", "is {}, but {}", resources.ranks(), error.what());
  }
}

void Admission::add_notes(const ResolvedJob& resolved, v1::Plan& plan) const {
  const auto note = [&](const std::string& text) {
    plan.add_notes(text);
    plan.add_placement_notes(text);
  };
  const v1::Job& job = resolved.job;
  const bool is_deterministic = job.training().deterministic();
  if (job.resources().device() != "cuda") {
    if (!is_deterministic) note("`training.deterministic: false` changes nothing on the CPU");
    if (resolved.device_was_auto && !found_.gpu_problem().empty())
      note("`device: auto` chose the CPU on a host with NVIDIA's driver: " + found_.gpu_problem());
    return;
  }
  if (simulated_gpu_library() != nullptr) note(kSimulatorWarning);
  if (kind_of(job.model()).is_language_model && job.training().precision() == "fp32") {
    note(
        "training.precision is fp32, in which a recent GPU's matmuls are many times slower than "
        "in bf16; `precision: bf16` still keeps the masters and the optimizer's state in FP32");
  }
  if (!is_deterministic)
    note("training.deterministic is false, so no other run or restart will repeat these bits");
  if (gpu_bytes_needed(plan) > capacity_.gpu_bytes)
    note("the job may run out of memory: " + describe_gpu_shortage(plan, capacity_.gpu_bytes));
}

void Admission::check_memory(const v1::Plan& plan, const Origins& origins) const {
  if (plan.job().resources().device() == "cuda") {
    if (kLeastShareNeeded * gpu_bytes_needed(plan) > capacity_.gpu_bytes)
      origins.refuse("model", "{}", describe_gpu_shortage(plan, capacity_.gpu_bytes));
  } else if (config_.hosts_size() == 1 && is_this_host(config_.hosts(0).name())) {
    check_host_memory(plan, origins);
  }
}

}  // namespace muond
