#include "tests/simulated_gpu/timeline.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>
#include <ranges>
#include <vector>

#include "tests/simulated_gpu/counts.h"
#include "tests/simulated_gpu/faults.h"

namespace simulated_gpu {
namespace {

constexpr int kStreams = std::tuple_size_v<Clock>;

struct Access {
  Range memory;
  Use use;
  int stream;
  std::int64_t tick;
  std::string work;
};

struct Timeline {
  std::mutex mutex;
  Clock host{};
  std::array<Clock, kStreams> clocks{};
  // What the host has not waited for: by stream in order, and again those to pinned memory.
  std::array<std::deque<Access>, kStreams> pending;
  std::vector<Access> pinned;
};

// Never destroyed, since tensors are freed until the process ends.
Timeline& timeline() {
  static auto* const only = new Timeline;
  return *only;
}

void merge(Clock& into, const Clock& from) {
  for (int stream = 0; stream < kStreams; ++stream)
    into[stream] = std::max(into[stream], from[stream]);
}

// The host may read what a stream reads, and may not touch what a stream writes.
void keep_host_out(const Access& access) {
  protect(access.memory, access.use == Use::kWrite ? PROT_NONE : PROT_READ);
}

void check_order(const Timeline& all, const Access& now) {
  for (int other = 0; other < kStreams; ++other) {
    for (const Access& earlier : all.pending[other] | std::views::reverse) {
      if (earlier.tick <= all.clocks[now.stream][other]) break;
      if ((earlier.use == Use::kRead && now.use == Use::kRead) ||
          !earlier.memory.overlaps(now.memory))
        continue;
      fault("a race: ", now.work, " on stream ", now.stream % kStreamsPerDevice,
            " does not wait for ", earlier.work, " on stream ", other % kStreamsPerDevice);
    }
  }
}

}  // namespace

int& current_device() {
  thread_local int device = 0;
  return device;
}

int& current_stream_id(int device) {
  thread_local std::array<int, kDevices> ids{};
  return ids.at(device);
}

Stream stream_from_pool(int device) {
  static std::atomic<int> taken = 0;
  return {device, 1 + taken++ % (kStreamsPerDevice - 1)};
}

void access(Stream stream, Range memory, Use use, const std::string& work) {
  if (memory.bytes == 0) return;
  const std::optional<int> region = region_of(memory.first);
  if (!region) fault(work, " was given the host's pageable memory, or none");
  if (region != kPinned && region != stream.device)
    fault(work, " runs on cuda:", stream.device, ", and was given memory of cuda:", *region);

  Timeline& all = timeline();
  const std::scoped_lock lock(all.mutex);
  Clock& clock = all.clocks[stream.index()];
  merge(clock, all.host);
  const Access now{memory, use, stream.index(), ++clock[stream.index()], work};
  check_order(all, now);
  all.pending[now.stream].push_back(now);
  if (region != kPinned) return;
  const auto is_written = [&](const Access& earlier) {
    return earlier.use == Use::kWrite && earlier.memory.overlaps(memory);
  };
  if (use == Use::kWrite || std::ranges::none_of(all.pinned, is_written)) keep_host_out(now);
  all.pinned.push_back(now);
}

Clock position_of(Stream stream) {
  const std::scoped_lock lock(timeline().mutex);
  return timeline().clocks[stream.index()];
}

void stream_waits_for(Stream stream, const Clock& position) {
  const std::scoped_lock lock(timeline().mutex);
  merge(timeline().clocks[stream.index()], position);
}

void host_waits_for(const Clock& position, const std::string& reason) {
  Timeline& all = timeline();
  const std::scoped_lock lock(all.mutex);
  merge(all.host, position);
  const auto has_finished = [&](const Access& work) { return work.tick <= all.host[work.stream]; };
  bool drains = false;
  for (std::deque<Access>& queue : all.pending) {
    if (std::erase_if(queue, has_finished) > 0 && queue.empty()) drains = true;
  }
  if (drains) count(Counted::kDrainingWaits, reason);

  for (const Access& work : all.pinned) protect(work.memory, PROT_READ | PROT_WRITE);
  std::erase_if(all.pinned, has_finished);
  std::ranges::stable_sort(all.pinned, {}, &Access::use);
  std::ranges::for_each(all.pinned, keep_host_out);
}

bool host_has_waited_for(const Clock& position) {
  const std::scoped_lock lock(timeline().mutex);
  return std::ranges::equal(position, timeline().host, std::less_equal());
}

bool is_in_use(Range pinned) {
  const std::scoped_lock lock(timeline().mutex);
  return std::ranges::any_of(timeline().pinned,
                             [&](const Access& work) { return work.memory.overlaps(pinned); });
}

}  // namespace simulated_gpu
