#pragma once

#include <ATen/record_function.h>
#include <c10/core/Event.h>

#include <deque>
#include <vector>

#include "core/base/stopwatch.h"

namespace muond {

// Times stretches of a device's work. On a GPU it puts events in the current stream, so that timing
// never makes the host wait.
class DeviceTimer {
 public:
  // A profile shows each stretch under `name`.
  DeviceTimer(c10::Device device, const char* name) : device_(device), name_(name) {}

  template <typename Work>
  void time(Work work) {
    RECORD_USER_SCOPE(name_);
    mark();
    work();
    mark();
  }

  // Begins a stretch, or ends the one that has begun.
  void mark();

  // The stretches so far.
  [[nodiscard]] std::size_t count() const { return marks_ / 2; }

  // The milliseconds in the first `stretches`. Call it once the device has finished them.
  [[nodiscard]] double milliseconds(std::size_t stretches) const;
  [[nodiscard]] double milliseconds() const { return milliseconds(count()); }

  void reset() { marks_ = 0; }

 private:
  c10::Device device_;
  const char* name_;
  std::size_t marks_ = 0;
  // One of these holds the marks. They are kept for the next step.
  std::deque<c10::Event> events_;
  std::vector<double> times_;
  Stopwatch clock_;
};

}  // namespace muond
