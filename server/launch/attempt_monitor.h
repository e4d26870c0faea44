#pragma once

#include <optional>
#include <vector>

#include "common/run_folder.h"
#include "muond/v1/config.pb.h"
#include "muond/v1/stored_run.pb.h"
#include "server/launch/children.h"
#include "server/launch/process_session.h"

namespace muond {

// Watches one launch of a run's workers, started by this daemon or an earlier one, until all of its
// local processes are gone. Not thread-safe.
class AttemptMonitor {
 public:
  struct Ending {
    // Rank 0's last word, if it got as far as that. Otherwise `failure` says why not.
    std::optional<v1::Progress> outcome;
    v1::Failure failure;
  };

  // `record.launch().pid()` is 0 where the launch has yet to `start`, or its daemon died first.
  AttemptMonitor(const v1::StoredRun& record, RunFolder folder, Children& children);

  // Writes attempt.json, which also dismisses any rank of an earlier attempt, and starts mpirun.
  [[nodiscard]] pid_t start(const v1::DaemonConfig& config, const v1::Attempt& attempt);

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
  };

  void check_launcher(double seconds);
  void check_ranks(double seconds);
  [[nodiscard]] bool processes_are_gone(double seconds);
  [[nodiscard]] Ending conclude() const;
  [[nodiscard]] std::string read_output() const;
  [[nodiscard]] std::filesystem::path scratch() const;

  std::string run_;
  int number_;
  RunFolder folder_;
  std::int64_t log_offset_;
  double stall_seconds_;
  double transfer_timeout_seconds_;
  Children& children_;
  pid_t pid_;
  ProcessSession session_;
  bool is_own_child_ = false;

  std::vector<Rank> ranks_;
  double age_ = 0;
  // Since any rank last had something new to report.
  double standstill_ = 0;
  double launcher_stopped_for_ = 0;
  bool launcher_is_gone_ = false;
  std::string launcher_fate_ = "ended";
  std::optional<v1::Failure> reported_;
  double since_report_ = 0;
  // Set once the daemon itself is ending the processes.
  std::optional<v1::Failure> verdict_;
  double ending_for_ = 0;
};

}  // namespace muond
