#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "server/launch/host_slots.h"

// Who runs where, as a pure function of the hosts, the live runs and the queue.
namespace muond {

struct Seat {
  std::string host;
  std::optional<int> gpu;

  bool operator==(const Seat&) const = default;
};

// A queued run.
struct Demand {
  std::string run;
  int priority = 0;
  int ranks = 1;
  int threads = 1;
  bool gpu = false;
  std::optional<int> min_ranks;
};

// A live run. Each rank takes `threads` CPU slots, though a rank with a GPU does not wait for them.
struct Allocation {
  std::string run;
  int priority = 0;
  int threads = 1;
  std::vector<Seat> seats;
  // It has more threads than there are slots, so nothing starts beside it.
  bool alone = false;
  // It has been asked to stop.
  bool leaving = false;
  // It is on its way into Slurm's queue.
  bool unlisted = false;
  // What it asked for, which is more than its seats if a host was lost.
  int wanted_ranks = 0;
};

struct Schedule {
  std::vector<Allocation> starts;
  std::vector<std::string> preempted;
  // Live runs that should save and start again, since there is room for more of their ranks.
  std::vector<std::string> growing;
  // Why each of the other queued runs waits.
  std::map<std::string, std::string> reasons;
};

// `allocations` are oldest first, and `queue` is in order of arrival. Higher priorities go first.
// No run overtakes one that waits for the same kind of slot, so a large run is never starved.
[[nodiscard]] Schedule schedule(const std::vector<HostSlots>& hosts,
                                std::vector<Allocation> allocations, std::vector<Demand> queue);

// Slurm chooses the hosts, so the seats are blank. Runs go to it one at a time, which keeps their
// order.
[[nodiscard]] Schedule schedule_for_slurm(int max_jobs, const std::vector<Allocation>& allocations,
                                          std::vector<Demand> queue);

}  // namespace muond
