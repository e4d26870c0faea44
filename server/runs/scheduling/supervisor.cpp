#include "server/runs/scheduling/supervisor.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <fstream>

#include "common/formats/upgrade.h"
#include "common/process/secrets.h"
#include "core/base/fail.h"
#include "server/runs/store/named_links.h"
#include "server/runs/store/run_records.h"
#include "server/runs/store/run_state.h"

// The supervisor's answers to requests. supervisor_loop.cpp has what it does by itself.
namespace muond {
namespace {

[[noreturn]] void refuse_in_state(const v1::Run& run, std::string_view advice) {
  fail(ErrorKind::kRefused, "run {} is {}; {}", run.id(), v1::Run::State_Name(run.state()), advice);
}

void add_slots(v1::Slots& total, const v1::Slots& part) {
  total.set_cpus(total.cpus() + part.cpus());
  total.set_cpus_in_use(total.cpus_in_use() + part.cpus_in_use());
  total.set_gpus(total.gpus() + part.gpus());
  total.set_gpus_in_use(total.gpus_in_use() + part.gpus_in_use());
}

// The other state folder that a live run belongs to, if `home` is a copy of it. A folder that has
// been moved is no copy.
std::optional<fs::path> original_home(const DaemonHome& home, const v1::StoredRun& record) {
  const fs::path recorded = record.home();
  if (recorded.empty()) return std::nullopt;
  std::error_code error;
  if (recorded == home.root() || fs::equivalent(recorded, home.root(), error)) return std::nullopt;
  const fs::file_status there = fs::status(recorded / "runs" / record.run().id(), error);
  return there.type() == fs::file_type::not_found ? std::nullopt : std::optional(recorded);
}

}  // namespace

template <typename Work>
auto Supervisor::locked(Work work) const {
  return once_unlocked([&] {
    const std::scoped_lock lock(mutex_);
    return work();
  });
}

Supervisor::Supervisor(DaemonHome home, v1::DaemonConfig config, RunStore& store,
                       Children& children, MakeLauncher make_launcher)
    : home_(std::move(home)),
      config_(std::move(config)),
      store_(store),
      children_(children),
      make_launcher_(std::move(make_launcher)),
      warnings_(reconcile_with_folders(home_, store_)),
      clusters_(make_clusters(config_, children)) {
  for (const v1::StoredRun& stored : store_.unfinished()) {
    Active& active = active_[stored.run().id()];
    active.record = stored;
    next_position_ = std::max(next_position_, stored.queue_position() + 1);
    if (const std::optional<fs::path> original = original_home(home_, stored))
      pause_in_copy(active.record, *original);
    active.record.set_home(home_.root());
    active.unsaved = true;
    if (!active.record.has_launch()) continue;
    spdlog::info("run {}: adopting attempt {}", stored.run().id(), stored.attempts());
    active.monitor = make_monitor(stored);
  }
}

void Supervisor::tell_of_changes(std::function<void(const v1::StoredRun&)> listener) {
  listener_ = std::move(listener);
  for (const v1::StoredRun& record : all()) listener_(record);
}

void Supervisor::start() {
  thread_ = std::jthread([this](const std::stop_token& stop) { keep_ticking(stop); });
}

v1::StoredRun Supervisor::find(const std::string& run) const {
  auto active = active_.find(run);
  v1::StoredRun record;
  if (active == active_.end()) {
    record = store_.get(run);
    active = active_.find(record.run().id());
  }
  if (active != active_.end()) record = active->second.record;
  // The stored path is not used, so that a state folder can be moved.
  record.mutable_run()->set_run_dir(home_.runs() / record.run().id());
  return record;
}

v1::StoredRun Supervisor::get(const std::string& run) const {
  return locked([&] { return find(run); });
}

v1::ListRunsResponse Supervisor::list(const v1::ListRunsRequest& request) const {
  v1::ListRunsResponse page = once_unlocked([&] { return store_.list(request); });
  const std::scoped_lock lock(mutex_);
  for (v1::Run& run : *page.mutable_runs()) {
    if (active_.contains(run.id())) run = active_.at(run.id()).record.run();
    run.set_run_dir(home_.runs() / run.id());
    run.clear_job();
  }
  if (request.page_token().empty())
    page.mutable_warnings()->Assign(warnings_.begin(), warnings_.end());
  return page;
}

std::vector<v1::StoredRun> Supervisor::all() const {
  std::vector<v1::StoredRun> records = once_unlocked([&] { return store_.all(); });
  const std::scoped_lock lock(mutex_);
  for (v1::StoredRun& record : records) {
    if (active_.contains(record.run().id())) record = active_.at(record.run().id()).record;
  }
  return records;
}

v1::DaemonStatus Supervisor::status() const {
  v1::DaemonStatus status;
  status.set_pid(::getpid());
  status.set_version(MUOND_VERSION);
  status.set_home(home_.root());
  status.set_launcher(config_.launcher());
  status.set_tcp_address(config_.tcp().address());
  status.mutable_slots();

  const std::scoped_lock lock(mutex_);
  std::map<std::string, v1::Slots> by_host;
  for (const auto& [id, active] : active_) {
    if (active.record.run().state() == v1::Run::queued || !active.record.has_launch()) continue;
    const int threads = active.record.run().job().resources().threads_per_rank();
    for (const v1::RankPlace& place : active.record.launch().places()) {
      v1::Slots& slots = by_host[place.host()];
      slots.set_cpus_in_use(slots.cpus_in_use() + threads);
      slots.set_gpus_in_use(slots.gpus_in_use() + (place.has_gpu() ? 1 : 0));
    }
    v1::Run& run = *status.add_live_runs() = find(id).run();
    run.clear_job();
  }
  for (const HostSlots& host : clusters_.front()->hosts()) {
    v1::HostStatus& row = *status.add_hosts();
    row.set_name(host.name);
    row.set_reachable(host.health == HostHealth::kUp);
    *row.mutable_slots() = by_host[host.name];
    row.mutable_slots()->set_cpus(host.cpus);
    row.mutable_slots()->set_gpus(host.gpus);
    add_slots(*status.mutable_slots(), row.slots());
  }
  return status;
}

bool Supervisor::is_idle() const {
  const std::scoped_lock lock(mutex_);
  return active_.empty();
}

// The store comes first, so that a change which it refuses has not happened.
v1::Run Supervisor::commit(std::vector<v1::StoredRun> records) {
  for (v1::StoredRun& record : records) record.set_revision(record.revision() + 1);
  store_.put_all(records);
  for (const v1::StoredRun& record : records) {
    spdlog::info("run {}: {}", record.run().id(), v1::Run::State_Name(record.run().state()));
    Active& active = active_[record.run().id()];
    active.record = record;
    active.seconds_held = 0;
    try_to_store(active, /*is_in_database=*/true);
  }
  const std::string& id = records.front().run().id();
  const Active& active = active_.at(id);
  follow_schedule();
  // The reply is not made by `find`, since no failure may follow a change that has been made.
  v1::Run run = active.record.run();
  run.set_run_dir(home_.runs() / id);
  if (!is_live(run.state()) && !active.unsaved) active_.erase(id);
  wake_.ring();
  return run;
}

std::int64_t Supervisor::count_queued() const {
  return std::ranges::count(active_, v1::Run::queued,
                            [](const auto& entry) { return entry.second.record.run().state(); });
}

std::int64_t Supervisor::queue_length() const {
  const std::scoped_lock lock(mutex_);
  return count_queued();
}

void Supervisor::require_room(std::size_t runs) const {
  const std::int64_t queued = count_queued();
  if (queued + static_cast<std::int64_t>(runs) <= config_.max_queued()) return;
  if (runs == 1) {
    fail(ErrorKind::kRefused, "{} runs are queued, which is the daemon's max_queued; try later",
         config_.max_queued());
  }
  fail(ErrorKind::kRefused,
       "{} runs beside the {} that are queued would pass the daemon's max_queued ({}), so none was "
       "queued",
       runs, queued, config_.max_queued());
}

void Supervisor::check_room(std::size_t runs) const {
  const std::scoped_lock lock(mutex_);
  require_room(runs);
}

v1::Run Supervisor::enqueue(std::vector<v1::StoredRun> records) {
  require_room(records.size());
  for (v1::StoredRun& record : records) {
    settle(record, v1::Run::queued);
    record.set_queue_position(next_position_++);
    record.clear_is_paused_copy();
    record.set_home(home_.root());
    record.set_format_version(kRecordFormatVersion);
  }
  return commit(std::move(records));
}

v1::StoredRun Supervisor::add_all(const std::vector<v1::StoredRun>& records) {
  return locked([&] {
    const std::optional<v1::StoredRun> earlier = store_.find_request(records.front().request_id());
    return find(earlier ? earlier->run().id() : enqueue(records).id());
  });
}

v1::Run Supervisor::requeue(const std::string& run,
                            const std::function<void(v1::StoredRun&)>& change) {
  return locked([&] {
    v1::StoredRun record = find(run);
    if (is_live(record.run().state())) refuse_in_state(record.run(), "pause it first");
    change(record);
    record.set_restarts_used(0);
    record.mutable_run()->set_setbacks(0);
    record.mutable_run()->clear_diverged();
    record.mutable_run()->clear_error();
    record.mutable_run()->clear_traceback();
    return enqueue({record});
  });
}

v1::Run Supervisor::amend(const std::string& run,
                          const std::function<void(v1::StoredRun&)>& change) {
  return locked([&] {
    v1::StoredRun record = find(run);
    change(record);
    return commit({record});
  });
}

v1::Run Supervisor::adopt(const v1::StoredRun& record, const fs::path& folder) {
  const std::string& id = record.run().id();
  return locked([&] {
    if (active_.contains(id) || fs::exists(home_.runs() / id))
      fail(ErrorKind::kRefused, "there is a run {} already", id);
    // An earlier try may have found the database locked, with the folder already on its way.
    fs::exists(folder) ? take_in(home_, store_, record, folder) : finish_arrivals(home_, store_);
    spdlog::info("run {}: restored", id);
    add_named_link(home_, record.run());
    listener_(record);
    return find(id).run();
  });
}

v1::Run Supervisor::pause(const std::string& run) {
  return locked([&] {
    v1::StoredRun record = find(run);
    if (record.run().state() == v1::Run::paused) return record.run();
    if (!is_live(record.run().state())) refuse_in_state(record.run(), "there is nothing to pause");
    if (record.has_launch()) {
      record.mutable_run()->set_state(v1::Run::pausing);
      record.mutable_launch()->set_stop(std::max(record.launch().stop(), v1::Launch::STOP_PAUSE));
    } else {
      settle(record, v1::Run::paused);
    }
    return commit({record});
  });
}

v1::Run Supervisor::cancel(const std::string& run) {
  return locked([&] {
    v1::StoredRun record = find(run);
    const v1::Run::State state = record.run().state();
    if (state == v1::Run::cancelled) return record.run();
    if (state == v1::Run::succeeded || state == v1::Run::failed) {
      fail(ErrorKind::kRefused, "run {} has already {}", record.run().id(),
           v1::Run::State_Name(state));
    }
    if (record.has_launch()) {
      record.mutable_launch()->set_stop(v1::Launch::STOP_CANCEL);
    } else {
      settle(record, v1::Run::cancelled);
    }
    return commit({record});
  });
}

v1::Run Supervisor::remove(const std::string& run) {
  v1::Run removed = locked([&] {
    v1::Run found = find(run).run();
    if (is_live(found.state())) refuse_in_state(found, "cancel it first");
    // The rename comes first, so that the next daemon finishes a deletion that was cut short.
    const fs::path doomed = doomed_folder(home_, found.id());
    if (fs::exists(found.run_dir())) fs::rename(found.run_dir(), doomed);
    try {
      store_.remove(found.id());
    } catch (const Error&) {
      std::error_code ignored;
      fs::rename(doomed, found.run_dir(), ignored);
      throw;
    }
    active_.erase(found.id());
    return found;
  });
  spdlog::info("run {}: deleted", removed.id());
  remove_named_link(home_, removed);
  fs::remove_all(doomed_folder(home_, removed.id()));
  // A full disk must not fail a deletion. Without its line, the run only stays in the backups.
  std::ofstream(home_.deleted_runs(), std::ios::app) << removed.id() + "\n";
  return removed;
}

std::optional<v1::Checkpoint> Supervisor::save(const std::string& id, SaveTicket& ticket) {
  const std::scoped_lock lock(mutex_);
  const auto found = active_.find(id);
  if (found == active_.end() || !found->second.record.has_launch()) return std::nullopt;
  Active& active = found->second;
  if (ticket.attempt != active.record.attempts()) {
    ticket = {active.record.attempts(), active.record.launch().saves_requested() + 1};
    active.record.mutable_launch()->set_saves_requested(ticket.number);
    try_to_store(active);
  }
  if (active.progress.saves_done() < ticket.number) return std::nullopt;
  return active.progress.checkpoint();
}

void Supervisor::save_all() {
  const v1::DaemonStatus now = status();
  for (const v1::Run& run : now.live_runs()) {
    SaveTicket ticket;
    save(run.id(), ticket);
  }
}

std::optional<v1::Orders> Supervisor::hear(const v1::RankReport& report, std::string_view token) {
  const std::scoped_lock lock(mutex_);
  const auto found = active_.find(report.run());
  if (found == active_.end()) return std::nullopt;
  Active& active = found->second;
  const v1::Launch& launch = active.record.launch();
  const int rank = report.worker().rank();
  if (!is_same_secret(token, launch.token()) || report.attempt() != active.record.attempts() ||
      rank < 0 || rank >= launch.places_size()) {
    return std::nullopt;
  }
  if (active.monitor->hear(report)) {
    if (report.has_progress()) active.progress = report.progress();
    if (apply_report(active.record, report)) try_to_store(active);
  }
  v1::Orders orders;
  orders.set_pause(launch.stop() == v1::Launch::STOP_PAUSE ||
                   launch.stop() == v1::Launch::STOP_PREEMPT);
  orders.set_saves_requested(launch.saves_requested());
  return orders;
}

}  // namespace muond
