#pragma once

#include <thread>

#include "common/process/doorbell.h"
#include "server/runs/backup/backups.h"

namespace muond {

// Keeps the daemon's own backup up to date, on a thread of its own. A run that could not be copied
// is tried again, after up to a minute, and one whose copy has gone is copied anew. It does nothing
// without `backup.to`. Thread-safe.
class BackupFollower {
 public:
  explicit BackupFollower(Backups& backups) : backups_(backups) {}

  // Call it once.
  void start();
  void hear(const v1::StoredRun& record);
  // Whether a copy is owed that has not been failing for an hour.
  [[nodiscard]] bool is_busy() const;

 private:
  struct Debt {
    // A change since the present try began.
    bool is_fresh = true;
    double seconds_to_wait = 0;
    Stopwatch since_try;
    Stopwatch since_change;
  };

  void follow(const std::stop_token& stop);

  Backups& backups_;
  mutable std::mutex mutex_;
  std::map<std::string, std::string> versions_;
  std::map<std::string, Debt> owed_;
  Doorbell wake_;
  std::jthread thread_;
};

}  // namespace muond
