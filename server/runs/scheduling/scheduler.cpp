#include "server/runs/scheduling/scheduler.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "core/base/wording.h"

namespace muond {
namespace {

using Hosts = std::vector<HostSlots>;
using Allocations = std::vector<Allocation>;

// The seats that one host could still give to `demand`.
std::vector<Seat> free_seats(const HostSlots& host, const Allocations& allocations,
                             const Demand& demand) {
  int cpus = host.cpus;
  std::vector<Seat> gpus;
  gpus.reserve(host.gpus);
  for (int gpu = 0; gpu < host.gpus; ++gpu) gpus.push_back({host.name, gpu});
  for (const Allocation& allocation : allocations) {
    for (const Seat& seat : allocation.seats) {
      if (seat.host != host.name) continue;
      cpus -= allocation.threads;
      std::erase(gpus, seat);
    }
  }
  if (demand.gpu) return gpus;
  return {static_cast<std::size_t>(std::max(0, cpus) / demand.threads), Seat{host.name, {}}};
}

int room(const Hosts& hosts, const Allocations& allocations, const Demand& demand) {
  return std::accumulate(hosts.begin(), hosts.end(), 0, [&](int sum, const HostSlots& host) {
    return sum + static_cast<int>(free_seats(host, allocations, demand).size());
  });
}

// Seats more ranks than there are slots, in proportion to each host's slots.
std::vector<Seat> crowd(const Hosts& hosts, int ranks) {
  std::int64_t total = 0;
  for (const HostSlots& host : hosts) total += host.cpus;
  std::vector<Seat> seats;
  for (std::int64_t so_far = 0; const HostSlots& host : hosts) {
    so_far += host.cpus;
    if (so_far > 0) seats.resize((so_far * ranks + total - 1) / total, {host.name, {}});
  }
  return seats;
}

// Seats the ranks on one host if any has room for all, and else on the hosts in their order. Empty
// if they do not fit.
std::vector<Seat> place(const Hosts& hosts, const Allocations& allocations, const Demand& demand,
                        bool alone) {
  if (std::ranges::any_of(allocations, &Allocation::alone)) return {};
  if (alone) return allocations.empty() ? crowd(hosts, demand.ranks) : std::vector<Seat>();
  std::vector<Seat> seats;
  for (const HostSlots& host : hosts) {
    const std::vector<Seat> free = free_seats(host, allocations, demand);
    if (std::ssize(free) >= demand.ranks) return {free.begin(), free.begin() + demand.ranks};
    seats.insert(seats.end(), free.begin(), free.end());
  }
  seats.resize(std::ssize(seats) >= demand.ranks ? demand.ranks : 0);
  return seats;
}

// As few runs of lower priority as make room, sparing the higher and then the older ones.
std::vector<std::string> choose_victims(const Hosts& hosts, const Allocations& allocations,
                                        const Demand& demand, bool alone) {
  Allocations staying;
  Allocations lower;
  for (const Allocation& allocation : allocations) {
    if (!allocation.leaving)
      (allocation.priority < demand.priority ? lower : staying).push_back(allocation);
  }
  if (place(hosts, staying, demand, alone).empty()) return {};
  std::ranges::stable_sort(lower, std::greater(), &Allocation::priority);
  std::vector<std::string> victims;
  for (const Allocation& allocation : lower) {
    staying.push_back(allocation);
    if (!place(hosts, staying, demand, alone).empty()) continue;
    staying.pop_back();
    victims.push_back(allocation.run);
  }
  return victims;
}

// Lowers `demand.ranks` where that is allowed. Returns why the run cannot start on the hosts that
// answer, or an empty string.
std::string fit_to_hosts(const Hosts& all, const Hosts& up, Demand& demand, bool alone) {
  const int most = room(up, {}, demand);
  if (alone ? !crowd(up, 1).empty() : most >= demand.ranks) return {};
  std::vector<std::string> lost;
  for (const HostSlots& host : all) {
    if (host.health == HostHealth::kUnknown) return fmt::format("checking host {}", host.name);
    if (host.health == HostHealth::kDown) lost.push_back(host.name);
  }
  if (lost.empty()) return "the daemon's config has too few slots for it";
  if (most < demand.min_ranks.value_or(demand.ranks)) {
    return fmt::format(
        "host {} does not answer, and the rest have room for {}; resources.min_ranks lets a run go "
        "on with fewer",
        first_few(lost, 3), counted(most, "rank"));
  }
  demand.ranks = most;
  return {};
}

std::string describe_shortage(const Hosts& hosts, const Allocations& allocations,
                              const Demand& demand, bool alone) {
  std::vector<std::string> runs;
  for (const Allocation& allocation : allocations) {
    if (allocation.alone)
      return fmt::format("run {} is oversubscribed, and runs alone", allocation.run);
    runs.push_back(allocation.run);
  }
  if (alone) {
    return fmt::format("it has more threads than there are CPU slots, so it runs alone, after {}",
                       first_few(runs, 3));
  }
  const int slots_per_rank = demand.gpu ? 1 : demand.threads;
  return fmt::format(
      "it needs {}, and {} can be had beside {}",
      counted(std::int64_t{demand.ranks} * slots_per_rank, demand.gpu ? "GPU" : "CPU slot"),
      room(hosts, allocations, demand) * slots_per_rank, first_few(runs, 3));
}

// The first run that would start again with more ranks than it has. It must not have to wait for
// them, so one grows at a time.
std::optional<std::string> choose_grower(const Hosts& hosts, const Hosts& up,
                                         const Allocations& allocations) {
  if (std::ranges::count(hosts, HostHealth::kUnknown, &HostSlots::health) > 0 ||
      std::ranges::any_of(allocations, &Allocation::leaving))
    return std::nullopt;
  for (const Allocation& live : allocations) {
    if (live.wanted_ranks <= std::ssize(live.seats) || live.alone) continue;
    Demand demand{.threads = live.threads, .gpu = live.seats.front().gpu.has_value()};
    demand.ranks = std::min(live.wanted_ranks, room(up, {}, demand));
    Allocations others = allocations;
    std::erase_if(others, [&](const Allocation& other) { return other.run == live.run; });
    if (demand.ranks > std::ssize(live.seats) && !place(up, others, demand, false).empty())
      return live.run;
  }
  return std::nullopt;
}

}  // namespace

Schedule schedule(const Hosts& hosts, Allocations allocations, std::vector<Demand> queue) {
  Hosts up = hosts;
  std::erase_if(up, [](const HostSlots& host) { return host.health != HostHealth::kUp; });
  std::ranges::stable_sort(queue, std::greater(), &Demand::priority);

  Schedule result;
  // The first run that waits for CPU slots, and the first that waits for GPUs.
  std::map<bool, std::string> first_waiting;
  for (Demand& demand : queue) {
    if (first_waiting.contains(demand.gpu)) {
      result.reasons[demand.run] = fmt::format("run {} is ahead of it", first_waiting[demand.gpu]);
      continue;
    }
    const bool alone = !demand.gpu && room(hosts, {}, demand) < demand.ranks;
    if (std::string reason = fit_to_hosts(hosts, up, demand, alone); !reason.empty()) {
      result.reasons[demand.run] = std::move(reason);
      continue;
    }
    if (std::vector<Seat> seats = place(up, allocations, demand, alone); !seats.empty()) {
      allocations.push_back({demand.run, demand.priority, demand.threads, std::move(seats), alone});
      result.starts.push_back(allocations.back());
      continue;
    }
    result.reasons[demand.run] = describe_shortage(up, allocations, demand, alone);
    for (const std::string& victim : choose_victims(up, allocations, demand, alone)) {
      std::ranges::find(allocations, victim, &Allocation::run)->leaving = true;
      result.preempted.push_back(victim);
    }
    first_waiting.emplace(demand.gpu, demand.run);
    if (alone) first_waiting.emplace(true, demand.run);
  }
  if (const auto run = first_waiting.empty() ? choose_grower(hosts, up, allocations) : std::nullopt)
    result.growing.push_back(*run);
  return result;
}

Schedule schedule_for_slurm(int max_jobs, const Allocations& allocations,
                            std::vector<Demand> queue) {
  std::ranges::stable_sort(queue, std::greater(), &Demand::priority);
  Schedule result;
  std::string reason;
  const auto ahead = [](const std::string& run) {
    return fmt::format("run {} is ahead of it", run);
  };
  if (const auto first = std::ranges::find_if(allocations, &Allocation::unlisted);
      first != allocations.end()) {
    reason = ahead(first->run);
  } else if (std::ssize(allocations) >= max_jobs) {
    reason = fmt::format("Slurm has {} already (slurm.max_jobs)", counted(max_jobs, "job"));
  }
  for (const Demand& demand : queue) {
    if (!reason.empty()) {
      result.reasons[demand.run] = reason;
      continue;
    }
    result.starts.push_back(
        {demand.run, demand.priority, demand.threads, std::vector<Seat>(demand.ranks)});
    reason = ahead(demand.run);
  }
  return result;
}

}  // namespace muond
