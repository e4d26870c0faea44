#pragma once

#include <thread>

#include "common/process/doorbell.h"
#include "server/launch/helper_process.h"
#include "server/launch/model_helper.h"
#include "server/runs/scheduling/supervisor.h"

namespace muond {

// Keeps one helper going for each tracker that lacks some of a run. The helper reads the runs as
// any client does, so no tracker can hold up a rank. Thread-safe.
class Trackers {
 public:
  Trackers(DaemonHome home, Children& children, const ModelHelper& helper)
      : home_(std::move(home)), children_(children), helper_(helper) {}

  // Call it once, when the daemon listens.
  void start();
  void hear(const v1::StoredRun& record);
  // Whether a tracker lacks something, and has not been failing for an hour.
  [[nodiscard]] bool is_busy() const;

  // Gives the trackers that work a few seconds to get the rest of the runs that have ended, which a
  // deletion would take from them. Throws CallerGone.
  void wait_for_endings() const;

  // Throws kInvalid for a tracker that the daemon has no client or no address for.
  v1::Run report(const v1::ReportRunRequest& request, Supervisor& supervisor) const;

 private:
  // By run: its `ending`.
  using Runs = std::map<std::string, std::string>;
  class Sender;

  void follow(const std::stop_token& stop);
  // By tracker. Drops the runs that have been sent or deleted.
  [[nodiscard]] std::map<std::string, Runs> owed_now();

  DaemonHome home_;
  Children& children_;
  const ModelHelper& helper_;
  mutable std::mutex mutex_;
  std::map<std::string, Runs> owed_;
  Stopwatch since_last_success_;
  Doorbell wake_;
  std::jthread thread_;
};

}  // namespace muond
