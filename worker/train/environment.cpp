#include "worker/train/environment.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <limits>
#include <set>

#include "core/kernels/kernels.h"
#include "worker/job/job_workload.h"
#include "worker/train/build.h"

namespace muond {
namespace {

// In the order of NsHardware.
constexpr std::array<std::string_view, 3> kAutoPrecisions{"fp32", "bf16", "fp16"};

}  // namespace

void remove_openmp_registration() {
  ::shm_unlink(fmt::format("/__KMP_REGISTERED_LIB_{}_{}", ::getpid(), ::getuid()).c_str());
}

void prepare_process(const v1::Job& job, c10::Device device) {
  at::set_num_threads(job.resources().threads_per_rank());
  remove_openmp_registration();
  if (job.resources().weights().starts_with("sharded")) {
    // Layers that come and go would leave the heap full of holes.
    mallopt(M_MMAP_THRESHOLD, 1 << 20);
  } else {
    // Every step allocates the same activations again. Handing them back to the system in between
    // would cost a page fault per 4 KiB.
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, std::numeric_limits<int>::max());
  }
  if (!device.is_cuda()) return;
  at::globalContext().setDeterministicAlgorithms(job.training().deterministic(),
                                                 /*warn_only=*/false);
  at::globalContext().setAllowTF32CuDNN(false);
  at::globalContext().setDeterministicFillUninitializedMemory(false);
}

v1::Environment settle_environment(const v1::Job& job, Communicator& comm, c10::Device device,
                                   const v1::Environment* saved,
                                   std::vector<std::string>& warnings) {
  const std::vector<std::string> processors = all_gather(comm, kernels_for(device).processor());
  const std::set<std::string> distinct(processors.begin(), processors.end());
  const std::vector<std::string> choices = all_gather(
      comm, std::string(kAutoPrecisions.at(static_cast<std::size_t>(detect_hardware(device)))));

  v1::Environment now;
  now.set_device(device.is_cuda() ? "cuda" : "cpu");
  now.set_processor(fmt::format("{}", fmt::join(distinct, " and ")));
  now.set_threads_per_rank(at::get_num_threads());
  now.set_build(describe_build(device.is_cuda()));
  if (device.is_cuda()) now.set_kernels(has_plain_kernels(job) ? "plain" : "fused");
  // BF16 only if every rank is fast at it.
  now.set_auto_ns_precision(std::ranges::count(choices, "fp32") > 0 ? "fp32" : choices.front());
  if (distinct.size() > 1) {
    warnings.push_back(fmt::format(
        "the ranks run on different processors ({}), so another placement may give other bits",
        now.processor()));
  }
  if (saved == nullptr) return now;

  if (saved->device() == now.device()) now.set_auto_ns_precision(saved->auto_ns_precision());
  const auto compare = [&](std::string_view what, const auto& before, const auto& after) {
    if (before == after) return;
    warnings.push_back(fmt::format(
        "{} changed from {} to {}: the run goes on, but its bits may differ from an unbroken run's",
        what, before, after));
  };
  compare("the processor", saved->processor(), now.processor());
  compare("threads_per_rank", saved->threads_per_rank(), now.threads_per_rank());
  if (!saved->kernels().empty() && device.is_cuda())
    compare("training.kernels", saved->kernels(), now.kernels());
  compare("the build", saved->build(), now.build());
  return now;
}

NsHardware hardware_of(const v1::Environment& environment) {
  return static_cast<NsHardware>(
      std::ranges::find(kAutoPrecisions, environment.auto_ns_precision()) -
      kAutoPrecisions.begin());
}

}  // namespace muond
