#include "core/kernels/device_timer.h"

#include <c10/core/impl/VirtualGuardImpl.h>

namespace muond {

void DeviceTimer::mark() {
  if (device_.is_cpu()) {
    times_.resize(marks_++);
    times_.push_back(clock_.milliseconds());
    return;
  }
  // BACKEND_DEFAULT is the kind of event that keeps a time.
  if (marks_ == events_.size())
    events_.emplace_back(device_.type(), c10::EventFlag::BACKEND_DEFAULT);
  events_[marks_++].record(c10::impl::VirtualGuardImpl(device_.type()).getStream(device_));
}

double DeviceTimer::milliseconds(std::size_t stretches) const {
  // The stream is idle by now, but its last event may have been recorded a moment ago.
  if (!device_.is_cpu() && stretches > 0) events_[2 * stretches - 1].synchronize();
  double total = 0;
  for (std::size_t start = 0; start < 2 * stretches; start += 2) {
    total += device_.is_cpu() ? times_[start + 1] - times_[start]
                              : events_[start].elapsedTime(events_[start + 1]);
  }
  return total;
}

}  // namespace muond
