#pragma once

#include <thread>

namespace muond {

// While it lives, shows on standard error what the daemon is preparing: on a
// terminal as one line that changes, and elsewhere as a line for each file and every ten seconds.
class PreparationLine {
 public:
  PreparationLine();

 private:
  std::jthread thread_;
};

}  // namespace muond
