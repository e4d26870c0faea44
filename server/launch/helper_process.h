#pragma once

#include "common/formats/daemon_home.h"
#include "common/formats/helper_folder.h"
#include "server/launch/children.h"

namespace muond {

// One helper, and all that it starts. Those that are left end with the object.
class HelperProcess {
 public:
  // Waits for a turn, since only a few helpers run at once. Throws CallerGone.
  HelperProcess(const DaemonHome& home, Children& children, Command command);
  HelperProcess(const HelperProcess&) = delete;
  HelperProcess& operator=(const HelperProcess&) = delete;
  ~HelperProcess();

  // The wait status, or nothing after `stall_seconds` without progress. The Caller is told what the
  // helper says in `folder`, or else `activity`. Throws CallerGone.
  [[nodiscard]] std::optional<int> wait(const HelperFolder& folder, const std::string& activity,
                                        double stall_seconds);

  // Ends what the helpers of a daemon that was killed had started.
  static void end_orphans(const DaemonHome& home);

 private:
  struct Turn {
    Turn();
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();
  };

  Turn turn_;
  Children& children_;
  std::string mark_;
  pid_t pid_ = 0;
  std::optional<int> status_;
};

}  // namespace muond
