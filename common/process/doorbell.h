#pragma once

#include <chrono>

namespace muond {

// A timed wait that another thread can cut short. The standard library's timed waits follow the
// wall clock in some builds, so setting that clock back would lengthen them. Thread-safe.
class Doorbell {
 public:
  Doorbell();
  Doorbell(const Doorbell&) = delete;
  Doorbell& operator=(const Doorbell&) = delete;
  ~Doorbell();

  // Ends the present wait, or else the next one.
  void ring() const;
  void wait(std::chrono::milliseconds longest) const;

 private:
  int descriptor_;
};

}  // namespace muond
