#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "common/formats/daemon_home.h"
#include "common/process/doorbell.h"
#include "server/launch/attempt_monitor.h"
#include "server/runs/scheduling/cluster.h"
#include "server/runs/store/run_store.h"

namespace muond {

// Owns every change to a run's record, and keeps the live runs going on a thread of its own: it
// starts, adopts, preempts and restarts them. Destroying it leaves their processes running.
//
// Thread-safe. No call waits for a worker, and a request waits up to a minute for a database that
// another process has locked. A `run` is as for `RunStore::get`.
class Supervisor {
 public:
  using MakeLauncher = std::function<std::unique_ptr<Launcher>(const v1::StoredRun&)>;

  // Without `make_launcher`, each attempt gets the launcher that the config names.
  Supervisor(DaemonHome home, v1::DaemonConfig config, RunStore& store, Children& children,
             MakeLauncher make_launcher = {});

  // `listener` gets each run's record now, and again whenever it has been stored. It runs under the
  // supervisor's lock, so it must be quick. Call this before `start`.
  void tell_of_changes(std::function<void(const v1::StoredRun&)> listener);

  // Starts the thread, which keeps calling `advance` with the time that has passed. Call it once.
  void start();
  void stop() { thread_ = {}; }
  // Polls every attempt and follows the schedule. The supervisor has no other clock.
  void advance(double seconds);

  [[nodiscard]] v1::StoredRun get(const std::string& run) const;
  // A page, the newest first. runs/tools/many_runs.h has the other orders.
  [[nodiscard]] v1::ListRunsResponse list(const v1::ListRunsRequest& request) const;
  [[nodiscard]] std::vector<v1::StoredRun> all() const;
  [[nodiscard]] v1::DaemonStatus status() const;
  [[nodiscard]] bool is_idle() const;
  [[nodiscard]] std::int64_t queue_length() const;

  // Queues a new run and returns it, unless a run has its request id: then it returns that one.
  v1::StoredRun add(const v1::StoredRun& record) { return add_all({record}); }
  // The same for the first of several, which are queued all or not at all.
  v1::StoredRun add_all(const std::vector<v1::StoredRun>& records);
  // Throws kRefused unless the queue has room for that many.
  void check_room(std::size_t runs) const;
  // Queues a run that is not live, after `change` has edited its record.
  v1::Run requeue(const std::string& run, const std::function<void(v1::StoredRun&)>& change);
  // Edits what no worker reads of a run's record, whatever its state.
  v1::Run amend(const std::string& run, const std::function<void(v1::StoredRun&)>& change);
  // Takes in a run that is not live, with its whole folder. Throws kRefused if its id is taken.
  v1::Run adopt(const v1::StoredRun& record, const fs::path& folder);
  v1::Run pause(const std::string& run);
  v1::Run cancel(const std::string& run);
  // Deletes a run that is not live, with its folder.
  v1::Run remove(const std::string& run);

  struct SaveTicket {
    int attempt = -1;
    std::int64_t number = 0;
  };
  // Asks the run's workers to save, unless `ticket` shows that they have been asked, and returns
  // the checkpoint once there is one. Call it until it does, or the run has no workers.
  std::optional<v1::Checkpoint> save(const std::string& id, SaveTicket& ticket);
  void save_all();

  // Nothing if `token` is not that of the run's present attempt.
  [[nodiscard]] std::optional<v1::Orders> hear(const v1::RankReport& report,
                                               std::string_view token);

 private:
  struct Active {
    v1::StoredRun record;
    std::unique_ptr<AttemptMonitor> monitor;
    v1::Progress progress;
    // The record has changes that could not be stored. The run stays here until they are.
    bool unsaved = false;
    double seconds_to_next_store = 0;
    // After a failure the run backs off, and stays queued for this long and this reason.
    double seconds_held = 0;
    std::string held_for;
  };

  // Runs `work` under the lock, and again while the database is locked.
  template <typename Work>
  auto locked(Work work) const;

  // All of these run under the lock.
  [[nodiscard]] v1::StoredRun find(const std::string& run) const;
  [[nodiscard]] std::int64_t count_queued() const;
  void require_room(std::size_t runs) const;
  // Both return the first run.
  v1::Run commit(std::vector<v1::StoredRun> records);
  v1::Run enqueue(std::vector<v1::StoredRun> records);
  void try_to_store(Active& active, bool is_in_database = false);
  void tick(double seconds);
  void tend(Active& active, double seconds);
  void conclude(Active& active, const AttemptMonitor::Ending& ending);
  void watch(Active& active, double seconds);
  void follow_schedule();
  void launch(Active& active, const Allocation& allocation);
  [[nodiscard]] std::unique_ptr<AttemptMonitor> make_monitor(const v1::StoredRun& record);
  [[nodiscard]] Cluster& cluster_of(const v1::Launch& launch) const;
  [[nodiscard]] v1::Attempt describe_attempt(const v1::StoredRun& record) const;

  void keep_ticking(const std::stop_token& stop);

  DaemonHome home_;
  v1::DaemonConfig config_;
  RunStore& store_;
  Children& children_;
  MakeLauncher make_launcher_;
  std::function<void(const v1::StoredRun&)> listener_ = [](const v1::StoredRun&) {};

  mutable std::mutex mutex_;
  Doorbell wake_;
  // About the state folder as a whole.
  std::vector<std::string> warnings_;
  // New runs go to the first.
  std::vector<std::unique_ptr<Cluster>> clusters_;
  std::map<std::string, Active> active_;
  std::int64_t next_position_ = 0;
  std::jthread thread_;
};

}  // namespace muond
