#include "tests/simulated_gpu/address_space.h"

#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <mutex>

#include "tests/simulated_gpu/faults.h"

namespace simulated_gpu {
namespace {

constexpr std::size_t kAllBytes = (kDevices + 1) * kRegionBytes;

char* guarded = nullptr;
char* open = nullptr;
pid_t owner = 0;
struct sigaction earlier_handler{};

void on_segmentation_fault(int /*signal*/, siginfo_t* info, void* /*context*/) {
  const std::optional<int> region = region_of(info->si_addr);
  if (region == kPinned) fatal_fault("the host touched pinned memory that a stream may be using");
  if (region) fatal_fault("the host touched device memory");
  // The instruction runs again, and meets that handler.
  sigaction(SIGSEGV, &earlier_handler, nullptr);
}

void map_memory() {
  const int file = memfd_create("simulated-gpu", MFD_CLOEXEC);
  TORCH_CHECK(file >= 0 && ftruncate(file, kAllBytes) == 0, "the simulated GPU has no memory");
  const auto map = [&](int rights) {
    void* start = mmap(nullptr, kAllBytes, rights, MAP_SHARED | MAP_NORESERVE, file, 0);
    TORCH_CHECK(start != MAP_FAILED, "the simulated GPU's memory cannot be mapped");
    return static_cast<char*>(start);
  };
  open = map(PROT_READ | PROT_WRITE);
  guarded = map(PROT_NONE);
  close(file);
  owner = getpid();
  protect({guarded + kPinned * kRegionBytes, kRegionBytes}, PROT_READ | PROT_WRITE);

  struct sigaction handler{};
  handler.sa_sigaction = on_segmentation_fault;
  handler.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &handler, &earlier_handler);
}

}  // namespace

char* region_start(int region) {
  static std::once_flag once;
  std::call_once(once, map_memory);
  if (getpid() != owner) fault("a process used the device after it was forked from one that had");
  return guarded + region * kRegionBytes;
}

std::optional<int> region_of(const void* address) {
  const auto* byte = static_cast<const char*>(address);
  if (guarded == nullptr || byte < guarded || byte >= guarded + kAllBytes) return std::nullopt;
  return static_cast<int>((byte - guarded) / kRegionBytes);
}

void* reachable(const void* address) {
  return region_of(address) ? open + (static_cast<const char*>(address) - guarded)
                            : const_cast<void*>(address);
}

void protect(Range pinned, int rights) {
  char* page = guarded + (pinned.first - guarded) / kPageBytes * kPageBytes;
  TORCH_CHECK(mprotect(page, pinned.end() - page, rights) == 0, "mprotect failed");
}

}  // namespace simulated_gpu
