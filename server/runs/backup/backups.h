#pragma once

#include <set>

#include "server/runs/backup/place.h"
#include "server/runs/backup/run_files.h"
#include "server/runs/scheduling/supervisor.h"

namespace muond {

// Brings backups up to date while the runs go on. Calls block, throw CallerGone, and are
// thread-safe. Those for one backup take turns.
class Backups {
 public:
  Backups(DaemonHome home, v1::BackupConfig config, const Supervisor& supervisor,
          const ModelHelper& helper)
      : home_(std::move(home)),
        config_(std::move(config)),
        supervisor_(supervisor),
        helper_(helper),
        serves_a_backup_(fs::exists(home_.backup_mark())) {}

  [[nodiscard]] const v1::BackupConfig& config() const { return config_; }
  // Whether the daemon's own backup is to have this run. The original of a paused copy may still be
  // training, and a daemon that serves a backup has its original's config. Both have the later
  // word.
  [[nodiscard]] bool follows(const v1::StoredRun& record) const;

  // Every run. It also mends a backup that has lost files.
  v1::BackupResponse back_up(const v1::BackupRequest& request);
  // Copies those of these runs that the daemon's own backup does not have as they are, and any that
  // it has lost. Returns the runs that are worth another try. One thread calls it.
  [[nodiscard]] std::set<std::string> catch_up(const std::set<std::string>& runs);
  // The runs that the daemon's own backup has lost, found without writing there. They no longer
  // count as safe. `catch_up`'s thread calls it.
  [[nodiscard]] std::set<std::string> find_lost();

  // A request's URL or folder, or without one the daemon's, as it is stored and shown.
  [[nodiscard]] std::string url_of(const std::string& given) const;
  [[nodiscard]] std::unique_ptr<BackupPlace> open(const std::string& url, bool writes) const;

  // While it lives, no other call works on that backup.
  class Turn {
   public:
    Turn(Backups& backups, std::string url);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

   private:
    Backups& backups_;
    std::string url_;
  };

 private:
  class Copies;
  class Pass;

  // Those of `runs` that the daemon's own backup follows.
  [[nodiscard]] std::vector<std::string> in_order_of_arrival(const std::set<std::string>& runs);
  // Looks for `runs` and one more, another each time, and for all if one has gone. Returns those
  // that have gone, which no longer count as safe.
  [[nodiscard]] std::set<std::string> check(Copies& copies, std::vector<std::string> runs);

  DaemonHome home_;
  v1::BackupConfig config_;
  const Supervisor& supervisor_;
  const ModelHelper& helper_;
  bool serves_a_backup_;
  ContentNames names_;
  // The oldest first, and perhaps with deleted ones. Only `catch_up`'s thread uses it.
  std::vector<std::string> followed_;
  std::size_t probes_ = 0;
  std::mutex mutex_;
  std::set<std::string> in_use_;
};

}  // namespace muond
