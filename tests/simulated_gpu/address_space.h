#pragma once

#include <cstddef>
#include <optional>

// The memory of the devices, and the host's pinned memory, are one file that is mapped twice.
// Tensors point into the first mapping, where the host may touch only the pinned pages that no
// stream is using. The simulator computes in the second.
namespace simulated_gpu {

inline constexpr int kDevices = 4;
// Regions 0 to kDevices - 1 are the devices' memory, and this one is the pinned memory.
inline constexpr int kPinned = kDevices;
inline constexpr std::size_t kRegionBytes = std::size_t{8} << 30;
inline constexpr std::size_t kPageBytes = 4096;

struct Range {
  [[nodiscard]] const char* end() const { return first + bytes; }
  [[nodiscard]] bool overlaps(const Range& other) const {
    return first < other.end() && other.first < end();
  }

  const char* first = nullptr;
  std::size_t bytes = 0;
};

// The first call makes the mappings. Like CUDA, they do not survive a fork.
[[nodiscard]] char* region_start(int region);

// Nothing for the host's pageable memory.
[[nodiscard]] std::optional<int> region_of(const void* address);

// The same byte in the second mapping. A pageable address stays as it is.
[[nodiscard]] void* reachable(const void* address);

// Sets the host's rights to the pages of a pinned range, as PROT_ flags.
void protect(Range pinned, int rights);

}  // namespace simulated_gpu
