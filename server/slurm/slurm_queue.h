#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "server/launch/background_command.h"

namespace muond {

// The user's jobs as Slurm last listed them. One `squeue` serves every run, since a cluster's
// controller is shared. Not thread-safe.
class SlurmQueue {
 public:
  struct Job {
    std::int64_t id = 0;
    std::string state;
    std::string reason;
  };
  using Jobs = std::map<std::string, Job>;  // By name.

  SlurmQueue(Children& children, double poll_seconds)
      : children_(children), poll_seconds_(poll_seconds) {}

  // Call at short intervals, with the time since the last call, while any job is of interest.
  void poll(double seconds);

  // Asks for a listing at once, and returns a ticket for it.
  [[nodiscard]] std::int64_t refresh();

  // Null until a listing has begun after the ticket was given, and has succeeded.
  [[nodiscard]] const Jobs* jobs(std::int64_t ticket) const;

  // Why the last listing failed, or empty.
  [[nodiscard]] const std::string& trouble() const { return trouble_; }

 private:
  Children& children_;
  double poll_seconds_;
  double seconds_left_ = 0;
  std::optional<BackgroundCommand> squeue_;
  std::int64_t begun_ = 0;
  std::int64_t listed_ = 0;
  Jobs jobs_;
  std::string trouble_;
};

// Slurm's own clients give up on a silent controller sooner than this.
inline constexpr double kSlurmDeadlineSeconds = 300;

}  // namespace muond
