#include "worker/train/user_signals.h"

#include <csignal>

namespace muond {

UserSignals& user_signals() {
  static constinit UserSignals signals;
  return signals;
}

void handle_user_signals() {
  struct sigaction action{};
  action.sa_handler = [](int signal) {
    (signal == SIGUSR1 ? user_signals().save : user_signals().requeue) = true;
  };
  action.sa_flags = SA_RESTART;
  sigaction(SIGUSR1, &action, nullptr);
  sigaction(SIGUSR2, &action, nullptr);
}

void hold_back_user_signals(bool is_held) {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGUSR1);
  sigaddset(&signals, SIGUSR2);
  pthread_sigmask(is_held ? SIG_BLOCK : SIG_UNBLOCK, &signals, nullptr);
}

}  // namespace muond
