#pragma once

#include <vector>

#include "muond/v1/config.pb.h"
#include "server/launch/background_command.h"
#include "server/launch/host_slots.h"

namespace muond {

// Knows which hosts answer, by running `AGENT HOST true` as Open MPI would. Not thread-safe.
class HostProber {
 public:
  HostProber(const v1::DaemonConfig& config, Children& children);

  [[nodiscard]] const std::vector<HostSlots>& hosts() const { return hosts_; }

  // Holds a remote host back from new runs until it has answered again.
  void recheck(const std::string& name);

  // Call at short intervals, with the time since the last call.
  void poll(double seconds);

 private:
  struct Probe {
    std::optional<BackgroundCommand> command;
    double seconds_to_next = 0;
  };

  std::vector<std::string> agent_;
  Children& children_;
  std::vector<HostSlots> hosts_;
  std::vector<Probe> probes_;
};

}  // namespace muond
