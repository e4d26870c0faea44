#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "common/process/failure.h"
#include "muond/v1/stored_run.pb.h"

namespace muond {

// For whatever an attempt makes outside its state folder.
[[nodiscard]] inline std::string launch_name(const v1::StoredRun& record) {
  return "muond-" + record.run().id() + "-" + std::to_string(record.attempts()) + "-" +
         record.launch().tag();
}

// Starts, follows and ends the processes of one attempt. One that is made for a launch of an
// earlier daemon takes it over. Destroying it leaves the processes alone. No call waits.
class Launcher {
 public:
  enum class Phase : std::uint8_t {
    kQueued,     // A cluster's scheduler has yet to start it.
    kSuspended,  // A cluster's scheduler has stopped it for a while.
    kRunning,
    kEnding,
    kGone,
  };

  struct Status {
    Phase phase = Phase::kRunning;
    // Why it waits, or how it ended: "mpirun exited with status 1".
    std::string text;
    // A failure that only the launcher can see. In kRunning, the caller should then call `stop`.
    std::optional<v1::Failure> verdict;
    // Whether the launcher's output is likely to explain its end.
    bool explains_itself = false;
    // The signal that ended a rank, where an exit status shows one.
    std::optional<int> rank_signal;
  };

  virtual ~Launcher() = default;

  // attempt.json has been written.
  virtual void start(const v1::Attempt& attempt) = 0;
  virtual void stop() = 0;
  // Call at short intervals, with the time since the last call.
  [[nodiscard]] virtual Status poll(double seconds) = 0;
  // Writes what a later daemon needs to take over. Returns whether that is new.
  virtual bool identify(v1::Launch& launch) const = 0;
};

}  // namespace muond
