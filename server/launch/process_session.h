#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace muond {

// Holds, in the environment of an attempt's processes, a value that no other process has.
inline constexpr const char* kMarkVariable = "MUOND_ATTEMPT";

// The local processes of one attempt, whichever daemon started them: those in its launcher's
// session that carry its mark. The mark keeps a signal from reaching an unrelated process that has
// been given the same id.
class ProcessSession {
 public:
  enum class Leader : std::uint8_t { kGone, kStopped, kRunning };

  ProcessSession(pid_t leader, std::string mark) : leader_(leader), mark_(std::move(mark)) {}

  [[nodiscard]] Leader leader() const;
  // Counts a process that is still exiting, and a zombie that this daemon has yet to reap.
  [[nodiscard]] bool is_empty() const;

  void signal_leader(int signal) const;
  void kill_all() const;

 private:
  pid_t leader_;
  std::string mark_;
};

// The live processes whose mark starts with `prefix`, in whichever session.
[[nodiscard]] std::vector<pid_t> marked_processes(const std::string& prefix);

// Changes whenever the process reads, writes or takes more memory.
[[nodiscard]] std::string activity_of(pid_t pid);

}  // namespace muond
