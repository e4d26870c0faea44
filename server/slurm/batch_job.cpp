#include "server/slurm/batch_job.h"

#include <iostream>

#include "common/formats/json.h"
#include "common/process/failure.h"
#include "core/base/fail.h"
#include "server/launch/hosts.h"
#include "server/launch/mpirun.h"

namespace muond {
namespace {

void place_ranks(v1::Attempt& attempt) {
  Children children;
  const bool on_gpus = attempt.job().resources().device() == "cuda";
  const int ranks = attempt.places_size();
  attempt.clear_places();
  for (const NodeShare& node : allocation_nodes("SLURM_TASKS_PER_NODE", children)) {
    const bool remote = !is_this_host(node.name) || !is_this_host(attempt.daemon_host());
    if (remote && attempt.tcp_address().empty()) {
      fail(ErrorKind::kInvalid,
           "Slurm gave the run node {}, from which workers report over TCP; add a `tcp` block to "
           "the daemon's config",
           node.name);
    }
    for (int local = 0; local < node.count && attempt.places_size() < ranks; ++local) {
      v1::RankPlace& place = *attempt.add_places();
      place.set_host(node.name);
      place.set_remote(remote);
      // Slurm numbers a job's GPUs from 0 on each node.
      if (on_gpus) place.set_gpu(local);
    }
  }
  if (attempt.places_size() < ranks) {
    fail(ErrorKind::kInvalid, "Slurm gave {} tasks for {} ranks; see slurm.sbatch_args",
         attempt.places_size(), ranks);
  }
}

}  // namespace

void run_batch_job(const RunFolder& folder, int attempt_number) {
  try {
    auto attempt = fs::exists(folder.attempt()) ? read_json_file<v1::Attempt>(folder.attempt())
                                                : v1::Attempt();
    if (attempt.number() != attempt_number || !attempt.places(0).host().empty()) {
      std::cerr << fmt::format("muond: attempt {} is over, or another job has it\n",
                               attempt_number);
      return;
    }
    place_ranks(attempt);
    replace_file(folder.attempt(), to_json(attempt, 1) + "\n", 0600);
    become(ranks_command(attempt.launcher(), attempt, folder, ""));
  } catch (const std::exception& error) {
    print_failure(failure(error.what(), /*retry=*/false));
  }
}

}  // namespace muond
