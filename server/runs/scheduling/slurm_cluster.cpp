#include "server/runs/scheduling/slurm_cluster.h"

#include "server/slurm/slurm_launcher.h"
#include "server/slurm/slurm_request.h"

namespace muond {
namespace {

class SlurmCluster final : public Cluster {
 public:
  SlurmCluster(const v1::Slurm& config, Children& children)
      : config_(config), children_(children), queue_(children, config.poll_seconds()) {}

  [[nodiscard]] Capacity capacity() const override {
    if (config_.gpus_per_node() == 0)
      return {.why_no_gpus = "its config gives no slurm.gpus_per_node"};
    return {.gpus = std::numeric_limits<int>::max(), .gpu_bytes = gpu_bytes_of(config_)};
  }

  [[nodiscard]] std::vector<int> ranks_by_host(const Demand& demand) const override {
    if (!demand.gpu) return {};
    return fill_hosts(demand.ranks, gpu_ranks_per_node(config_, demand.ranks));
  }

  [[nodiscard]] Schedule schedule(std::vector<Allocation> allocations,
                                  std::vector<Demand> queue) const override {
    return schedule_for_slurm(config_.max_jobs(), allocations, std::move(queue));
  }

  // The job's id is 0 until Slurm lists it.
  std::string claim(v1::Launch& launch) const override {
    launch.set_slurm_job(0);
    return "waiting for Slurm";
  }
  [[nodiscard]] bool owns(const v1::Launch& launch) const override {
    return launch.has_slurm_job();
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher_for(const v1::StoredRun& record,
                                                       const RunFolder& folder) override {
    return make_slurm_launcher(config_, record, folder, queue_, children_);
  }

  void poll(double seconds, bool has_launches) override {
    if (has_launches) queue_.poll(seconds);
  }

 private:
  const v1::Slurm& config_;
  Children& children_;
  SlurmQueue queue_;
};

}  // namespace

std::unique_ptr<Cluster> make_slurm_cluster(const v1::Slurm& config, Children& children) {
  return std::make_unique<SlurmCluster>(config, children);
}

}  // namespace muond
