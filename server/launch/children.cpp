#include "server/launch/children.h"

#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <cstring>

namespace muond {

Children::Children() { prctl(PR_SET_CHILD_SUBREAPER, 1); }

pid_t Children::start(const Command& command) {
  const std::scoped_lock lock(mutex_);
  const pid_t pid = spawn(command);
  statuses_[pid].reset();
  return pid;
}

std::optional<int> Children::take_status(pid_t pid) {
  reap();
  const std::scoped_lock lock(mutex_);
  const std::optional<int> status = statuses_.at(pid);
  if (status) statuses_.erase(pid);
  return status;
}

void Children::abandon(pid_t pid) {
  const std::scoped_lock lock(mutex_);
  // The signal is safe: a child's id cannot be reused until the child is reaped.
  if (!statuses_.at(pid)) ::kill(-pid, SIGKILL);
  statuses_.erase(pid);
}

void Children::reap() {
  const std::scoped_lock lock(mutex_);
  int status = 0;
  for (pid_t pid = 0; (pid = ::waitpid(-1, &status, WNOHANG)) > 0;) {
    if (const auto child = statuses_.find(pid); child != statuses_.end()) child->second = status;
  }
}

std::string describe_wait_status(int status) {
  if (WIFEXITED(status)) return fmt::format("exited with status {}", WEXITSTATUS(status));
  return fmt::format("was killed by signal {} ({})", WTERMSIG(status), strsignal(WTERMSIG(status)));
}

}  // namespace muond
