#include "server/runs/scheduling/cluster.h"

#include <algorithm>

#include "server/launch/host_prober.h"
#include "server/launch/local_launcher.h"
#include "server/runs/scheduling/slurm_cluster.h"

namespace muond {
namespace {

class OwnHosts final : public Cluster {
 public:
  OwnHosts(const v1::DaemonConfig& config, Children& children)
      : config_(config), children_(children), prober_(config, children) {}

  [[nodiscard]] Capacity capacity() const override {
    Capacity all{.starts_from_here = true};
    for (const v1::Host& host : config_.hosts()) {
      all.gpus += host.gpus();
      if (host.gpus() > 0) all.gpu_bytes = std::max(all.gpu_bytes, gpu_bytes_of(host));
    }
    return all;
  }

  [[nodiscard]] std::vector<int> ranks_by_host(const Demand& demand) const override {
    std::vector<HostSlots> idle;
    for (const v1::Host& host : config_.hosts())
      idle.push_back({host.name(), host.cpus(), host.gpus()});
    std::vector<int> ranks;
    for (const Allocation& start : muond::schedule(idle, {}, {demand}).starts) {
      for (const HostSlots& host : idle) {
        if (const auto count = std::ranges::count(start.seats, host.name, &Seat::host))
          ranks.push_back(static_cast<int>(count));
      }
    }
    return ranks;
  }

  [[nodiscard]] Schedule schedule(std::vector<Allocation> allocations,
                                  std::vector<Demand> queue) const override {
    return muond::schedule(prober_.hosts(), std::move(allocations), std::move(queue));
  }

  std::string claim(v1::Launch& /*launch*/) const override { return {}; }
  [[nodiscard]] bool owns(const v1::Launch& launch) const override {
    return !launch.has_slurm_job();
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher_for(const v1::StoredRun& record,
                                                       const RunFolder& folder) override {
    return make_local_launcher(config_, record, folder, children_);
  }

  void poll(double seconds, bool /*has_launches*/) override { prober_.poll(seconds); }
  [[nodiscard]] std::vector<HostSlots> hosts() const override { return prober_.hosts(); }
  void recheck(const v1::Launch& failed) override {
    for (const v1::RankPlace& place : failed.places()) prober_.recheck(place.host());
  }

 private:
  const v1::DaemonConfig& config_;
  Children& children_;
  HostProber prober_;
};

}  // namespace

std::vector<std::unique_ptr<Cluster>> make_clusters(const v1::DaemonConfig& config,
                                                    Children& children) {
  std::vector<std::unique_ptr<Cluster>> clusters;
  clusters.push_back(std::make_unique<OwnHosts>(config, children));
  clusters.push_back(make_slurm_cluster(config.slurm(), children));
  if (config.launcher() == "slurm") std::ranges::reverse(clusters);
  return clusters;
}

std::vector<int> fill_hosts(int ranks, int most) {
  std::vector<int> by_host;
  for (; ranks > 0; ranks -= most) by_host.push_back(std::min(ranks, most));
  return by_host;
}

}  // namespace muond
