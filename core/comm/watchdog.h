#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <mutex>
#include <string>
#include <thread>

namespace muond {

// Aborts a GPU's queue of transfers that has failed or stands still. It does so from a thread of
// its own, since any copy to the host blocks the caller for as long as a transfer before it is
// stuck.
class Watchdog {
 public:
  // The two are never called at once, nor beside `guarded` work, nor after `abort`.
  struct Queue {
    // Whether all transfers so far have finished. Throws if one has failed.
    std::function<bool()> is_idle;
    std::function<void()> abort;
  };

  Watchdog(Queue queue, std::chrono::duration<double> timeout);
  ~Watchdog();

  // Runs `work`, which may use the queue, and returns its result. If the queue has been aborted, or
  // `work` throws, this aborts it and throws kTransient.
  bool guarded(const std::function<bool()>& work);

 private:
  using Clock = std::chrono::steady_clock;

  // Returns false once the queue has been aborted. The caller holds the lock.
  bool attempt(const std::function<void()>& work);

  Queue queue_;
  std::chrono::duration<double> timeout_;
  std::mutex mutex_;
  Clock::time_point last_idle_ = Clock::now();
  std::string failure_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace muond
