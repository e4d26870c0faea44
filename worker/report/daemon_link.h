#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "common/formats/run_folder.h"
#include "common/process/doorbell.h"
#include "muond/v1/worker_link.pb.h"

namespace muond {

// A rank's line to the daemon. A thread of its own sends signs of life and fetches orders, so a
// long step is not taken for a frozen rank, and a dead daemon holds up nothing. That thread also
// ends the process if the attempt has been replaced. An attempt without a token has no daemon, and
// reports to nobody. Thread-safe.
class DaemonLink {
 public:
  DaemonLink(RunFolder folder, v1::Attempt attempt, int rank);
  ~DaemonLink();

  [[nodiscard]] v1::Orders orders() const;

  // Changes what the next reports say.
  void update(const std::function<void(v1::RankReport&)>& change);
  [[nodiscard]] v1::RankReport report() const;

  // Reports at once, waiting a second at most.
  void send();

 private:
  struct Connection;

  void keep_reporting(const std::stop_token& stop);
  void exit_if_replaced() const;

  RunFolder folder_;
  v1::Attempt attempt_;
  std::unique_ptr<Connection> connection_;
  mutable std::mutex mutex_;
  Doorbell stopping_;
  v1::RankReport report_;
  v1::Orders orders_;
  std::jthread thread_;
};

// The most that this process has had resident.
[[nodiscard]] std::int64_t peak_memory_bytes();

}  // namespace muond
