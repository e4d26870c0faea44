#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "common/formats/run_folder.h"
#include "server/launch/launcher.h"

namespace muond {

// Watches the ranks of one launch, started by this daemon or an earlier one, until its launcher is
// gone. Not thread-safe.
class AttemptMonitor {
 public:
  struct Ending {
    // The outcome that rank 0 wrote, if it got that far. Otherwise `failure` says why not.
    std::optional<v1::Progress> outcome;
    v1::Failure failure;
  };

  AttemptMonitor(const v1::StoredRun& record, RunFolder folder, std::unique_ptr<Launcher> launcher);

  // Writes attempt.json, which also dismisses any rank of an earlier attempt, and launches.
  void start(const v1::Attempt& attempt);

  [[nodiscard]] const Launcher& launcher() const { return *launcher_; }

  // Why a cluster's scheduler is not running the ranks just now, or empty.
  [[nodiscard]] std::string waiting_reason() const;

  // The failed file call that a rank is trying again, or empty.
  [[nodiscard]] std::string trouble() const;

  // Returns false for a report that a later one has overtaken.
  bool hear(const v1::RankReport& report);

  // Ends the processes without waiting for a checkpoint.
  void terminate(const std::string& cause);

  // Call at short intervals, with the time since the last call.
  [[nodiscard]] std::optional<Ending> poll(double seconds);

 private:
  struct Rank {
    std::string host;
    double silence = 0;
    std::int64_t sequence = -1;
    bool joined = false;
    std::string trouble;
  };

  void check_ranks(double seconds);
  [[nodiscard]] Ending conclude() const;
  [[nodiscard]] std::string read_output() const;

  std::string run_;
  int number_;
  RunFolder folder_;
  std::int64_t log_offset_;
  double stall_seconds_;
  double transfer_timeout_seconds_;
  std::unique_ptr<Launcher> launcher_;
  Launcher::Status status_;

  std::vector<Rank> ranks_;
  bool heard_ = false;
  // Whether an end before any rank is heard shows that the machine could not start them.
  bool may_not_have_started_;
  double age_ = 0;
  // Seconds since any rank last had something new to report.
  double standstill_ = 0;
  std::optional<v1::Failure> reported_;
  double since_report_ = 0;
  // Set once the daemon itself is ending the processes.
  std::optional<v1::Failure> verdict_;
};

}  // namespace muond
