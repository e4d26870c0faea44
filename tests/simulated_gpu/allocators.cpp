#include "tests/simulated_gpu/allocators.h"

#include <bit>
#include <cstring>
#include <map>
#include <mutex>

#include "tests/simulated_gpu/timeline.h"

namespace simulated_gpu {
namespace {

struct Block {
  // Blocks of one pool replace each other.
  struct Pool {
    auto operator<=>(const Pool&) const = default;

    int region;
    int stream_id;
    std::size_t bytes;
  };

  Pool pool;
  char* start;
  std::size_t requested_bytes = 0;
  // The other streams that use it, and once it is freed, where they were then.
  std::vector<Stream> guests;
  std::vector<Clock> last_uses;
};

struct Usage {
  std::size_t reserved = 0;
  std::int64_t allocated = 0;
  std::int64_t peak = 0;
};

struct Heap {
  std::mutex mutex;
  std::map<const char*, Block> live;
  std::map<Block::Pool, std::vector<Block>> spare;
  std::array<Usage, kDevices + 1> usage;
};

// Never destroyed, since tensors are freed until the process ends.
Heap& heap() {
  static auto* const only = new Heap;
  return *only;
}

// Blocks are never split or joined, so they come in few sizes: eight for each doubling.
std::size_t block_bytes(std::size_t bytes, std::size_t alignment) {
  const std::size_t grain = std::max(alignment, std::bit_floor(bytes) / 8);
  return (bytes + grain - 1) / grain * grain;
}

bool is_reusable(const Block& block) {
  return block.pool.region == kPinned ? !is_in_use({block.start, block.pool.bytes})
                                      : std::ranges::all_of(block.last_uses, host_has_waited_for);
}

char* take_block(Block::Pool pool, std::size_t bytes) {
  Heap& all = heap();
  const std::scoped_lock lock(all.mutex);
  Usage& usage = all.usage.at(pool.region);
  std::vector<Block>& spare = all.spare[pool];
  char* start = nullptr;
  if (const auto found = std::find_if(spare.rbegin(), spare.rend(), is_reusable);
      found != spare.rend()) {
    start = found->start;
    spare.erase(std::next(found).base());
  } else {
    TORCH_CHECK_WITH(OutOfMemoryError, usage.reserved + pool.bytes <= kRegionBytes,
                     "the simulated GPU is out of memory. Tried to allocate ", bytes, " bytes");
    start = region_start(pool.region) + std::exchange(usage.reserved, usage.reserved + pool.bytes);
  }
  all.live[start] = {pool, start, bytes};
  usage.peak = std::max(usage.peak, usage.allocated += static_cast<std::int64_t>(bytes));
  std::memset(reachable(start), 0xff, bytes);
  return start;
}

void release_block(void* start) {
  Heap& all = heap();
  const std::scoped_lock lock(all.mutex);
  Block block = std::move(all.live.extract(static_cast<char*>(start)).mapped());
  all.usage.at(block.pool.region).allocated -= static_cast<std::int64_t>(block.requested_bytes);
  for (const Stream guest : block.guests) block.last_uses.push_back(position_of(guest));
  all.spare[block.pool].push_back(std::move(block));
}

void copy_bytes(void* to, const void* from, std::size_t bytes) {
  std::memcpy(reachable(to), reachable(from), bytes);
}

class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    constexpr std::size_t kAlignment = 512;
    const Stream stream = current_stream(current_device());
    const c10::Device device(c10::kCUDA, static_cast<c10::DeviceIndex>(stream.device));
    if (bytes == 0) return {nullptr, device};
    char* start = take_block({stream.device, stream.id, block_bytes(bytes, kAlignment)}, bytes);
    return {start, start, release_block, device};
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    copy_bytes(to, from, bytes);
  }

  void recordStream(const c10::DataPtr& memory, c10::Stream stream) override {
    if (memory.get() == nullptr) return;
    const std::scoped_lock lock(heap().mutex);
    heap()
        .live.at(static_cast<char*>(memory.get()))
        .guests.push_back({stream.device_index(), static_cast<int>(stream.id())});
  }

  // The bytes that were asked for stand in for those that a caching allocator would reserve.
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    const std::scoped_lock lock(heap().mutex);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = heap().usage.at(device).allocated;
    stats.allocated_bytes[0].peak = heap().usage.at(device).peak;
    stats.reserved_bytes = stats.allocated_bytes;
    return stats;
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    const std::scoped_lock lock(heap().mutex);
    heap().usage.at(device).peak = heap().usage.at(device).allocated;
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void resetAccumulatedStats(c10::DeviceIndex /*device*/) override {}
};

// Each block has pages of its own, since the host's rights are set by the page.
class PinnedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    if (bytes == 0) return {nullptr, c10::kCPU};
    char* start = take_block({kPinned, 0, block_bytes(bytes, kPageBytes)}, bytes);
    return {start, start, release_block, c10::kCPU};
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    copy_bytes(to, from, bytes);
  }
};

}  // namespace

c10::DeviceAllocator& device_allocator() {
  static auto* const only = new DeviceAllocator;
  return *only;
}

c10::Allocator& pinned_allocator() {
  static auto* const only = new PinnedAllocator;
  return *only;
}

bool is_allocated(Range memory) {
  const std::scoped_lock lock(heap().mutex);
  const auto after = heap().live.upper_bound(memory.first);
  if (after == heap().live.begin()) return false;
  const Block& block = std::prev(after)->second;
  return memory.end() <= block.start + block.requested_bytes;
}

}  // namespace simulated_gpu
