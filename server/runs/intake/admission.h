#pragma once

#include "muond/v1/config.pb.h"
#include "muond/v1/plan.pb.h"
#include "muond/v1/worker_link.pb.h"
#include "server/job/resolve_job.h"
#include "server/runs/scheduling/cluster.h"

namespace muond {

// What this daemon's hosts can run. Each check throws kInvalid, with the key's place. Thread-safe.
class Admission {
 public:
  // `found` is what the daemon's own host said of its GPUs, if the config left that open.
  Admission(v1::DaemonConfig config, v1::HostReport found, Children& children);

  [[nodiscard]] const v1::DaemonConfig& config() const { return config_; }
  [[nodiscard]] const Cluster::Capacity& capacity() const { return capacity_; }
  [[nodiscard]] int gpus() const { return capacity_.gpus; }

  // Refuses `device: auto` where it would pass over GPUs that this build should be able to use.
  [[nodiscard]] ResolvedJob resolve(const WrittenJob& written) const;

  // Before a plan is made: that there are enough GPUs, and an MPI if the job needs one.
  void check_ranks(const ResolvedJob& resolved) const;
  // The version and path of the MPI. Throws kRefused if there is none.
  std::string check_mpi() const;

  // Adds the warnings that depend on the hosts.
  void add_notes(const ResolvedJob& resolved, v1::Plan& plan) const;
  // Refuses only a job that is sure not to fit.
  void check_memory(const v1::Plan& plan, const Origins& origins) const;

 private:
  // On hosts that are all up and idle.
  [[nodiscard]] v1::Placement place(const v1::Resources& resources) const;

  v1::DaemonConfig config_;
  v1::HostReport found_;
  Children& children_;
  std::unique_ptr<const Cluster> cluster_;
  Cluster::Capacity capacity_;
};

}  // namespace muond
