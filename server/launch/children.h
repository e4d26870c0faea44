#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "common/process/spawn.h"

namespace muond {

// Starts and reaps all of the daemon's children, and the orphans of its children, which it adopts
// so that none is left as a zombie. There is one per process. Thread-safe.
class Children {
 public:
  Children();

  [[nodiscard]] pid_t start(const Command& command);

  // The wait status of a child of `start` that has ended. It is returned once.
  [[nodiscard]] std::optional<int> take_status(pid_t pid);

  // Kills a child of `start`, with its process group, and drops its status.
  void abandon(pid_t pid);

  void reap();

 private:
  std::mutex mutex_;
  std::map<pid_t, std::optional<int>> statuses_;
};

// "exited with status 1", "was killed by signal 9 (Killed)".
[[nodiscard]] std::string describe_wait_status(int status);

}  // namespace muond
