#include "common/process/doorbell.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "core/base/fail.h"

namespace muond {

Doorbell::Doorbell() : descriptor_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (descriptor_ < 0) fail_system("create", "an event descriptor");
}

Doorbell::~Doorbell() { ::close(descriptor_); }

void Doorbell::ring() const { ::eventfd_write(descriptor_, 1); }

void Doorbell::wait(std::chrono::milliseconds longest) const {
  pollfd rung{.fd = descriptor_, .events = POLLIN};
  eventfd_t rings = 0;
  if (::poll(&rung, 1, static_cast<int>(longest.count())) > 0) ::eventfd_read(descriptor_, &rings);
}

}  // namespace muond
