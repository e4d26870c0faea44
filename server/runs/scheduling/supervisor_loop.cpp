#include <spdlog/spdlog.h>

#include <algorithm>

#include "common/process/secrets.h"
#include "core/base/stopwatch.h"
#include "core/base/wording.h"
#include "server/launch/hosts.h"
#include "server/runs/scheduling/supervisor.h"
#include "server/runs/store/divergence.h"
#include "server/runs/store/run_checkpoints.h"
#include "server/runs/store/run_records.h"
#include "server/runs/store/run_state.h"

// What the supervisor does by itself. supervisor.cpp has its answers to requests.
namespace muond {
namespace {

constexpr std::chrono::milliseconds kTick(50);
constexpr std::chrono::seconds kIdleTick(1);
// Time in which the daemon itself stood still does not count against a rank.
constexpr double kLongestTickSeconds = 0.25;
constexpr double kSecondsBetweenStores = 1;
// Through this many setbacks, about seven seconds, a run keeps its place and its slots. After that
// it waits behind all others, and preempts none.
constexpr int kSetbacksInPlace = 4;

Demand demand_of(const v1::Run& run) {
  const v1::Resources& resources = run.job().resources();
  return {run.id(),
          run.priority(),
          resources.ranks(),
          resources.threads_per_rank(),
          resources.device() == "cuda",
          resources.has_min_ranks() ? std::optional(resources.min_ranks()) : std::nullopt};
}

Allocation allocation_of(const v1::StoredRun& record) {
  const Demand demand = demand_of(record.run());
  Allocation allocation{demand.run, demand.priority, demand.threads};
  for (const v1::RankPlace& place : record.launch().places()) {
    allocation.seats.push_back(
        {place.host(), place.has_gpu() ? std::optional(place.gpu()) : std::nullopt});
  }
  allocation.alone = record.launch().alone();
  allocation.leaving = record.launch().stop() != v1::Launch::STOP_NONE;
  allocation.unlisted = record.launch().has_slurm_job() && record.launch().slurm_job() == 0;
  // A run that is still starting may be about to fail, on a host that has just been lost.
  if (record.run().state() == v1::Run::running) allocation.wanted_ranks = demand.ranks;
  return allocation;
}

v1::Launch launch_of(const Allocation& allocation, const std::vector<HostSlots>& hosts,
                     const RunFolder& folder) {
  v1::Launch launch;
  launch.set_token(random_hex(16));
  launch.set_tag(random_hex(3));
  launch.set_alone(allocation.alone);
  std::error_code missing;
  const auto log_bytes = static_cast<std::int64_t>(fs::file_size(folder.log(), missing));
  launch.set_log_offset(missing ? 0 : log_bytes);
  for (const Seat& seat : allocation.seats) {
    v1::RankPlace& place = *launch.add_places();
    if (seat.host.empty()) continue;
    place.set_host(seat.host);
    place.set_remote(std::ranges::find(hosts, seat.host, &HostSlots::name)->remote);
    if (seat.gpu) place.set_gpu(*seat.gpu);
  }
  return launch;
}

void warn_of_placement(v1::StoredRun& record, const Allocation& allocation) {
  v1::Run& run = *record.mutable_run();
  const std::int64_t ranks = std::ssize(allocation.seats);
  if (allocation.alone) {
    add_placement_warning(
        record, fmt::format("oversubscribed: no room for {} of {} in the CPU slots, so the run "
                            "goes alone and its ranks share cores",
                            counted(ranks, "rank"), counted(allocation.threads, "thread")));
  }
  if (ranks < run.job().resources().ranks()) {
    add_warning(run, fmt::format("a host is lost, so the run goes on with {} of its {} ranks",
                                 ranks, run.job().resources().ranks()));
  }
}

}  // namespace

void Supervisor::advance(double seconds) {
  const std::scoped_lock lock(mutex_);
  tick(seconds);
}

void Supervisor::keep_ticking(const std::stop_token& stop) {
  const std::stop_callback on_stop(stop, [&] { wake_.ring(); });
  for (Stopwatch since_tick; !stop.stop_requested();) {
    std::unique_lock lock(mutex_);
    try {
      tick(std::exchange(since_tick, {}).seconds());
    } catch (const std::exception& error) {
      spdlog::error("supervising runs: {}", error.what());
    }
    const bool has_nothing_to_watch =
        active_.empty() && std::ranges::none_of(clusters_.front()->hosts(), &HostSlots::remote);
    lock.unlock();
    wake_.wait(has_nothing_to_watch ? kIdleTick : kTick);
  }
}

void Supervisor::tick(double seconds) {
  seconds = std::min(seconds, kLongestTickSeconds);
  children_.reap();
  for (const std::unique_ptr<Cluster>& cluster : clusters_) {
    cluster->poll(seconds, std::ranges::any_of(active_, [&](const auto& entry) {
                    return entry.second.record.has_launch() &&
                           cluster->owns(entry.second.record.launch());
                  }));
  }
  for (auto& [id, active] : active_) tend(active, seconds);
  follow_schedule();
  std::erase_if(active_, [](const auto& entry) {
    return !is_live(entry.second.record.run().state()) && !entry.second.unsaved;
  });
}

// Whatever goes wrong with one run, the others are tended.
void Supervisor::tend(Active& active, double seconds) {
  active.seconds_held -= seconds;
  active.seconds_to_next_store -= seconds;
  if (active.unsaved && active.seconds_to_next_store <= 0) try_to_store(active);
  try {
    if (active.monitor) watch(active, seconds);
  } catch (const std::exception& error) {
    spdlog::error("run {}: {}", active.record.run().id(), error.what());
  }
}

void Supervisor::watch(Active& active, double seconds) {
  AttemptMonitor& monitor = *active.monitor;
  v1::StoredRun& record = active.record;
  if (record.launch().stop() == v1::Launch::STOP_CANCEL) monitor.terminate("cancelled");
  if (record.launch().stop() == v1::Launch::STOP_PAUSE && !monitor.waiting_reason().empty()) {
    monitor.terminate(monitor.waiting_reason());
  }
  const std::optional<AttemptMonitor::Ending> ending = monitor.poll(seconds);
  const bool is_identified = monitor.launcher().identify(*record.mutable_launch());
  apply_waiting(record, monitor.waiting_reason());
  if (const std::string trouble = monitor.trouble(); !trouble.empty())
    record.mutable_run()->set_waiting_reason("trying again: " + trouble);
  if (ending) {
    conclude(active, *ending);
  } else if (is_identified) {
    try_to_store(active);
  }
}

// For a change that has already happened to the processes. After a failure, later ticks try again.
void Supervisor::try_to_store(Active& active, bool is_in_database) {
  try {
    if (!is_in_database) {
      active.record.set_revision(active.record.revision() + 1);
      store_.put(active.record);
    }
    // A folder that has been removed by hand has no place for the record.
    if (fs::exists(home_.runs() / active.record.run().id())) write_record(home_, active.record);
    active.unsaved = false;
    listener_(active.record);
  } catch (const std::exception& error) {
    if (!active.unsaved) spdlog::error("run {}: {}", active.record.run().id(), error.what());
    active.unsaved = true;
    active.seconds_to_next_store = kSecondsBetweenStores;
  }
}

void Supervisor::conclude(Active& active, const AttemptMonitor::Ending& ending) {
  v1::StoredRun& record = active.record;
  v1::Run& run = *record.mutable_run();
  if (ending.outcome) {
    apply_outcome(record, *ending.outcome);
  } else {
    cluster_of(record.launch()).recheck(record.launch());
    // A checkpoint may have been committed since the last report.
    v1::Run in_folder;
    in_folder.set_run_dir(home_.runs() / run.id());
    in_folder = with_checkpoints(in_folder);
    for (const v1::Checkpoint& saved : in_folder.checkpoints()) {
      if (saved.problem().empty()) apply_checkpoint(record, saved);
    }
    apply_failure(record, ending.failure);
    active.seconds_held = ending.failure.preempted() ? 0 : back_off_seconds(record);
    active.held_for = "will try again: " + ending.failure.message();
  }
  judge_divergence(run, RunFolder(home_.runs() / run.id()));
  spdlog::info("run {}: {} at step {}{}", run.id(), v1::Run::State_Name(run.state()), run.step(),
               ending.outcome ? "" : ": " + ending.failure.message());
  active.monitor.reset();
  active.progress.Clear();
  try_to_store(active);
}

void Supervisor::follow_schedule() {
  std::vector<const v1::StoredRun*> records;
  records.reserve(active_.size());
  for (const auto& [id, active] : active_) records.push_back(&active.record);
  std::ranges::sort(records, {}, &v1::StoredRun::queue_position);
  std::vector<Allocation> allocations;
  std::vector<Demand> queue;
  for (const v1::StoredRun* record : records) {
    if (record->has_launch()) {
      allocations.push_back(allocation_of(*record));
    } else if (record->run().state() == v1::Run::queued) {
      const bool has_lost_place = record->run().setbacks() > kSetbacksInPlace;
      if (has_lost_place && active_.at(record->run().id()).seconds_held > 0) continue;
      queue.push_back(demand_of(record->run()));
      if (has_lost_place) queue.back().priority = std::numeric_limits<int>::min();
    }
  }

  const Schedule plan = clusters_.front()->schedule(std::move(allocations), std::move(queue));
  for (const auto& [id, reason] : plan.reasons) {
    active_.at(id).record.mutable_run()->set_waiting_reason(reason);
  }
  for (const Allocation& allocation : plan.starts) {
    if (Active& active = active_.at(allocation.run); active.seconds_held <= 0)
      launch(active, allocation);
  }
  for (auto& [id, active] : active_) {
    if (active.seconds_held > 0 && active.record.run().state() == v1::Run::queued)
      active.record.mutable_run()->set_waiting_reason(active.held_for);
  }
  const auto pause = [&](const std::string& id, bool grows) {
    Active& active = active_.at(id);
    if (!active.record.has_launch()) return;
    spdlog::info("run {}: pausing {}", id, grows ? "to take more ranks" : "for a higher priority");
    active.record.mutable_launch()->set_stop(v1::Launch::STOP_PREEMPT);
    active.record.mutable_launch()->set_grows(grows);
    active.record.mutable_run()->set_state(v1::Run::pausing);
    try_to_store(active);
  };
  for (const std::string& id : plan.preempted) pause(id, false);
  for (const std::string& id : plan.growing) pause(id, true);
}

void Supervisor::launch(Active& active, const Allocation& allocation) {
  v1::StoredRun& record = active.record;
  const RunFolder folder(home_.runs() / allocation.run);
  record.set_attempts(record.attempts() + 1);
  *record.mutable_launch() = launch_of(allocation, clusters_.front()->hosts(), folder);
  record.mutable_run()->clear_slurm_job();
  apply_waiting(record, clusters_.front()->claim(*record.mutable_launch()));
  warn_of_placement(record, allocation);
  active.monitor = make_monitor(record);
  try {
    // Stored before any process starts, so that a later daemon never reuses this attempt's number.
    store_.put(record);
    spdlog::info("run {}: attempt {} on {}", allocation.run, record.attempts(),
                 counted(std::ssize(allocation.seats), "rank"));
    active.monitor->start(describe_attempt(record));
  } catch (const std::exception& error) {
    // Only the machine can keep a process from starting.
    conclude(active, {{}, failure_of(Error(ErrorKind::kUnreachable, error.what()))});
    return;
  }
  active.monitor->launcher().identify(*record.mutable_launch());
  try_to_store(active);
}

std::unique_ptr<AttemptMonitor> Supervisor::make_monitor(const v1::StoredRun& record) {
  const RunFolder folder(home_.runs() / record.run().id());
  return std::make_unique<AttemptMonitor>(
      record, folder,
      make_launcher_ ? make_launcher_(record)
                     : cluster_of(record.launch()).launcher_for(record, folder));
}

Cluster& Supervisor::cluster_of(const v1::Launch& launch) const {
  return **std::ranges::find_if(clusters_,
                                [&](const auto& cluster) { return cluster->owns(launch); });
}

v1::Attempt Supervisor::describe_attempt(const v1::StoredRun& record) const {
  const v1::Run& run = record.run();
  v1::Attempt attempt;
  attempt.set_run(run.id());
  attempt.set_number(record.attempts());
  attempt.set_token(record.launch().token());
  *attempt.mutable_job() = run.job();
  if (run.has_until_step()) attempt.set_until_step(run.until_step());
  attempt.set_data_digest(record.data_digest());
  *attempt.mutable_earlier_data_digests() = record.earlier_data_digests();
  attempt.set_has_saved(record.has_saved_step());
  attempt.set_origin_fingerprint(record.origin_fingerprint());
  attempt.set_partial_sums(record.partial_sums());
  attempt.set_forked(run.has_forked_from());
  *attempt.mutable_places() = record.launch().places();
  attempt.set_daemon_home(home_.root());
  attempt.set_daemon_host(own_host_name());
  if (config_.has_mpirun()) attempt.mutable_launcher()->set_mpirun(config_.mpirun());
  *attempt.mutable_launcher()->mutable_mpirun_args() = config_.mpirun_args();
  *attempt.mutable_launcher()->mutable_rank_variables() = config_.rank_variables();
  attempt.set_tcp_address(config_.tcp().advertise());
  if (config_.tcp().has_tls_cert()) attempt.set_tls_ca_pem(read_file(config_.tcp().tls_ca()));
  return attempt;
}

}  // namespace muond
