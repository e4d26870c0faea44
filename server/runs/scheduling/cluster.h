#pragma once

#include <memory>

#include "common/formats/run_folder.h"
#include "muond/v1/config.pb.h"
#include "muond/v1/plan.pb.h"
#include "server/launch/children.h"
#include "server/launch/launcher.h"
#include "server/runs/scheduling/scheduler.h"

namespace muond {

// Where runs go: the daemon's own hosts, or a cluster's scheduler. No call waits.
class Cluster {
 public:
  virtual ~Cluster() = default;

  // What it can run. These depend on the config alone, and are thread-safe.

  struct Capacity {
    // Very large where a cluster's scheduler decides.
    int gpus = 0;
    // The memory of the largest GPU, or infinite if that of one is not known.
    double gpu_bytes = 0;
    // Why there is no GPU, where the config is the cause.
    std::string why_no_gpus;
    // The daemon's host starts the ranks, with its own MPI, and the other hosts are like it.
    bool starts_from_here = false;
  };
  [[nodiscard]] virtual Capacity capacity() const = 0;
  // The ranks of each host when all are up and idle, or nothing if that cannot be known.
  [[nodiscard]] virtual std::vector<int> ranks_by_host(const Demand& demand) const = 0;

  // What it is running. These are the supervisor's, under its lock.

  [[nodiscard]] virtual Schedule schedule(std::vector<Allocation> allocations,
                                          std::vector<Demand> queue) const = 0;
  // Marks a new launch as its own. Returns why the run then waits, if it does.
  virtual std::string claim(v1::Launch& launch) const = 0;
  [[nodiscard]] virtual bool owns(const v1::Launch& launch) const = 0;
  [[nodiscard]] virtual std::unique_ptr<Launcher> launcher_for(const v1::StoredRun& record,
                                                               const RunFolder& folder) = 0;
  // Call at short intervals, with the time since the last call.
  virtual void poll(double seconds, bool has_launches) = 0;

  // The hosts that the daemon itself watches.
  [[nodiscard]] virtual std::vector<HostSlots> hosts() const { return {}; }
  // Holds a failed launch's hosts back from new runs until they have answered again.
  virtual void recheck(const v1::Launch& /*failed*/) {}
};

// The first is the one that the config names, and takes new runs. The others only follow what an
// earlier daemon launched there. `config` and `children` outlive them.
[[nodiscard]] std::vector<std::unique_ptr<Cluster>> make_clusters(const v1::DaemonConfig& config,
                                                                  Children& children);

// Hosts of `most` ranks, and one with the rest.
[[nodiscard]] std::vector<int> fill_hosts(int ranks, int most);

// Infinite if the host's or the cluster's block does not say.
[[nodiscard]] double gpu_bytes_of(const auto& block) {
  return block.has_gpu_memory_gb() ? block.gpu_memory_gb() * 1e9
                                   : std::numeric_limits<double>::infinity();
}

}  // namespace muond
