#pragma once

#include <atomic>

namespace muond {

// To any rank or to mpirun, SIGUSR1 asks for a checkpoint, and SIGUSR2 to save and requeue.
struct UserSignals {
  std::atomic<bool> save = false;
  std::atomic<bool> requeue = false;
};

[[nodiscard]] UserSignals& user_signals();

// From now on they only set those flags. It may be called before any library is initialized.
void handle_user_signals();

// A signal that is held back waits, also across `exec`, until it is let through.
void hold_back_user_signals(bool is_held);

}  // namespace muond
