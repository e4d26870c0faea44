#include "core/comm/watchdog.h"

#include "core/base/error.h"
#include "core/base/join_words.h"

namespace muond {

Watchdog::Watchdog(Queue queue, std::chrono::duration<double> timeout)
    : queue_(std::move(queue)), timeout_(timeout), thread_([this] {
        for (; !stopping_; std::this_thread::sleep_for(std::chrono::milliseconds(20))) {
          const std::scoped_lock lock(mutex_);
          if (!attempt([] {})) return;
        }
      }) {}

Watchdog::~Watchdog() {
  stopping_ = true;
  thread_.join();
}

bool Watchdog::guarded(const std::function<bool()>& work) {
  const std::scoped_lock lock(mutex_);
  bool result = false;
  if (!attempt([&] { result = work(); })) throw Error(ErrorKind::kTransient, failure_);
  return result;
}

bool Watchdog::attempt(const std::function<void()>& work) {
  if (!failure_.empty()) return false;
  try {
    if (queue_.is_idle()) {
      last_idle_ = Clock::now();
    } else if (Clock::now() - last_idle_ > timeout_) {
      throw Error(ErrorKind::kTransient,
                  join_words("waited ", timeout_.count(),
                             " s for the other ranks' GPUs (resources.transfer_timeout_seconds)"));
    }
    work();
    return true;
  } catch (const std::exception& error) {
    failure_ = error.what();
    queue_.abort();
    return false;
  }
}

}  // namespace muond
