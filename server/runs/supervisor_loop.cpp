#include <spdlog/spdlog.h>

#include <algorithm>

#include "common/secrets.h"
#include "common/text_file.h"
#include "core/base/stopwatch.h"
#include "core/base/wording.h"
#include "server/launch/hosts.h"
#include "server/launch/local_launcher.h"
#include "server/runs/run_checkpoints.h"
#include "server/runs/run_state.h"
#include "server/runs/supervisor.h"
#include "server/slurm/slurm_launcher.h"

// What the supervisor does by itself. supervisor.cpp has its answers to requests.
namespace muond {
namespace {

constexpr std::chrono::milliseconds kTick(50);
constexpr std::chrono::seconds kIdleTick(1);
// Time in which the daemon itself stood still does not count against a rank.
constexpr double kLongestTickSeconds = 0.25;

Demand demand_of(const v1::Run& run) {
  const v1::Resources& resources = run.job().resources();
  return {run.id(),
          run.priority(),
          resources.ranks(),
          resources.threads_per_rank(),
          resources.device() == "cuda",
          resources.has_min_ranks() ? std::optional(resources.min_ranks()) : std::nullopt};
}

Holding holding_of(const v1::StoredRun& record) {
  const Demand demand = demand_of(record.run());
  Holding holding{demand.run, demand.priority, demand.threads};
  for (const v1::RankPlace& place : record.launch().places()) {
    holding.seats.push_back(
        {place.host(), place.has_gpu() ? std::optional(place.gpu()) : std::nullopt});
  }
  holding.alone = record.launch().alone();
  holding.leaving = record.launch().stop() != v1::Launch::STOP_NONE;
  holding.unlisted = record.launch().has_slurm_job() && record.launch().slurm_job() == 0;
  return holding;
}

v1::Launch launch_of(const Holding& holding, const std::vector<HostSlots>& hosts,
                     const RunFolder& folder) {
  v1::Launch launch;
  launch.set_token(random_hex(16));
  launch.set_alone(holding.alone);
  std::error_code missing;
  const auto log_bytes = static_cast<std::int64_t>(fs::file_size(folder.log(), missing));
  launch.set_log_offset(missing ? 0 : log_bytes);
  for (const Seat& seat : holding.seats) {
    v1::RankPlace& place = *launch.add_places();
    if (seat.host.empty()) continue;
    place.set_host(seat.host);
    place.set_remote(std::ranges::find(hosts, seat.host, &HostSlots::name)->remote);
    if (seat.gpu) place.set_gpu(*seat.gpu);
  }
  return launch;
}

void warn_of_placement(v1::StoredRun& record, const Holding& holding) {
  v1::Run& run = *record.mutable_run();
  const std::int64_t ranks = std::ssize(holding.seats);
  if (holding.alone) {
    add_placement_warning(
        record, fmt::format("oversubscribed: no room for {} of {} in the CPU slots, so the run "
                            "goes alone and its ranks share cores",
                            counted(ranks, "rank"), counted(holding.threads, "thread")));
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
  std::unique_lock lock(mutex_);
  for (Stopwatch since_tick; !stop.stop_requested();) {
    try {
      tick(std::exchange(since_tick, {}).seconds());
    } catch (const std::exception& error) {
      spdlog::error("supervising runs: {}", error.what());
    }
    const bool has_nothing_to_watch =
        active_.empty() && std::ranges::none_of(prober_.hosts(), &HostSlots::remote);
    wake_.wait_for(lock, stop, has_nothing_to_watch ? kIdleTick : kTick,
                   [&] { return has_nothing_to_watch && !active_.empty(); });
  }
}

void Supervisor::tick(double seconds) {
  seconds = std::min(seconds, kLongestTickSeconds);
  children_.reap();
  prober_.poll(seconds);
  if (std::ranges::any_of(active_, [](const auto& entry) {
        return entry.second.record.launch().has_slurm_job();
      })) {
    slurm_.poll(seconds);
  }
  for (auto& [id, active] : active_) {
    if (active.unsaved) try_to_store(active);
    if (active.monitor) watch(active, seconds);
  }
  follow_schedule();
  std::erase_if(active_, [](const auto& entry) {
    return !is_live(entry.second.record.run().state()) && !entry.second.unsaved;
  });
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
  if (ending) {
    conclude(active, *ending);
  } else if (is_identified) {
    try_to_store(active);
  }
}

// For a change that has already happened to the processes. If the disk is full, each later tick
// tries to store it again.
void Supervisor::try_to_store(Active& active) {
  try {
    store_.put(active.record);
    active.unsaved = false;
  } catch (const std::exception& error) {
    if (!active.unsaved) spdlog::error("run {}: {}", active.record.run().id(), error.what());
    active.unsaved = true;
  }
}

void Supervisor::conclude(Active& active, const AttemptMonitor::Ending& ending) {
  v1::StoredRun& record = active.record;
  v1::Run& run = *record.mutable_run();
  if (ending.outcome) {
    apply_outcome(record, *ending.outcome);
  } else {
    for (const v1::RankPlace& place : record.launch().places()) prober_.doubt(place.host());
    apply_failure(record, ending.failure);
    // A checkpoint may have been committed since the last report.
    for (const v1::Checkpoint& saved :
         list_checkpoints(RunFolder(home_.runs() / run.id()), false)) {
      if (saved.problem().empty()) run.set_fingerprint(saved.fingerprint());
    }
  }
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
  std::vector<Holding> holdings;
  std::vector<Demand> queue;
  for (const v1::StoredRun* record : records) {
    if (record->has_launch()) {
      holdings.push_back(holding_of(*record));
    } else if (record->run().state() == v1::Run::queued) {
      queue.push_back(demand_of(record->run()));
    }
  }

  const Schedule plan =
      config_.launcher() == "slurm"
          ? schedule_for_slurm(config_.slurm().max_jobs(), holdings, std::move(queue))
          : schedule(prober_.hosts(), std::move(holdings), std::move(queue));
  for (const auto& [id, reason] : plan.reasons) {
    active_.at(id).record.mutable_run()->set_waiting_reason(reason);
  }
  for (const Holding& holding : plan.starts) launch(active_.at(holding.run), holding);
  for (const std::string& id : plan.preempted) {
    Active& active = active_.at(id);
    if (!active.record.has_launch()) continue;
    spdlog::info("run {}: pausing for a higher priority", id);
    active.record.mutable_launch()->set_stop(v1::Launch::STOP_PREEMPT);
    active.record.mutable_run()->set_state(v1::Run::pausing);
    try_to_store(active);
  }
  wake_.notify_all();
}

void Supervisor::launch(Active& active, const Holding& holding) {
  v1::StoredRun& record = active.record;
  const RunFolder folder(home_.runs() / holding.run);
  record.set_attempts(record.attempts() + 1);
  *record.mutable_launch() = launch_of(holding, prober_.hosts(), folder);
  record.mutable_run()->clear_slurm_job();
  if (config_.launcher() == "slurm") record.mutable_launch()->set_slurm_job(0);
  apply_waiting(record, record.launch().has_slurm_job() ? "waiting for Slurm" : "");
  warn_of_placement(record, holding);
  active.monitor = make_monitor(record);
  try {
    // Stored before any process starts, so that a later daemon never reuses this attempt's number.
    store_.put(record);
    spdlog::info("run {}: attempt {} on {}", holding.run, record.attempts(),
                 counted(std::ssize(holding.seats), "rank"));
    active.monitor->start(describe_attempt(record));
  } catch (const std::exception& error) {
    AttemptMonitor::Ending ending;
    ending.failure.set_message(as_utf8(error.what()));
    conclude(active, ending);
    return;
  }
  active.monitor->launcher().identify(*record.mutable_launch());
  try_to_store(active);
}

std::unique_ptr<AttemptMonitor> Supervisor::make_monitor(const v1::StoredRun& record) {
  const RunFolder folder(home_.runs() / record.run().id());
  return std::make_unique<AttemptMonitor>(
      record, folder, make_launcher_ ? make_launcher_(record) : make_launcher(record, folder));
}

std::unique_ptr<Launcher> Supervisor::make_launcher(const v1::StoredRun& record,
                                                    const RunFolder& folder) {
  return record.launch().has_slurm_job()
             ? make_slurm_launcher(config_.slurm(), record, folder, slurm_, children_)
             : make_local_launcher(config_, record, folder, children_);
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
  attempt.set_forked(run.has_forked_from());
  *attempt.mutable_places() = record.launch().places();
  attempt.set_daemon_home(home_.root());
  attempt.set_daemon_host(own_host_name());
  if (config_.has_mpirun()) attempt.mutable_launcher()->set_mpirun(config_.mpirun());
  *attempt.mutable_launcher()->mutable_mpirun_args() = config_.mpirun_args();
  attempt.set_tcp_address(config_.tcp().advertise());
  if (config_.tcp().has_tls_cert()) attempt.set_tls_ca_pem(read_file(config_.tcp().tls_ca()));
  return attempt;
}

}  // namespace muond
