#pragma once

#include <optional>

#include "common/formats/daemon_home.h"
#include "common/formats/helper_folder.h"
#include "server/launch/children.h"

namespace muond {

// One helper, and all that it starts. Those that are left end with the object.
class HelperProcess {
 public:
  // Only a few helpers run at once, so one that `takes_a_turn` waits for it. One that spends its
  // time on a store or a tracker does not, or a slow server would keep jobs out. Throws CallerGone.
  HelperProcess(const DaemonHome& home, Children& children, Command command, bool takes_a_turn);
  HelperProcess(const HelperProcess&) = delete;
  HelperProcess& operator=(const HelperProcess&) = delete;
  ~HelperProcess();

  // The wait status, or nothing after `stall_seconds` without progress. The Caller is told what the
  // helper says in `folder`, or else `activity`. Throws CallerGone.
  [[nodiscard]] std::optional<int> wait(const HelperFolder& folder, const std::string& activity,
                                        double stall_seconds);

  // The wait status, if it has ended.
  [[nodiscard]] std::optional<int> poll();

  // Ends what the helpers of a daemon that was killed had started.
  static void end_orphans(const DaemonHome& home);

 private:
  struct Turn {
    Turn();
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();
  };

  std::optional<Turn> turn_;
  Children& children_;
  std::string mark_;
  pid_t pid_ = 0;
  std::optional<int> status_;
};

}  // namespace muond
