#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "tests/simulated_gpu/address_space.h"

// Work runs at once, on the thread that asks for it. Vector clocks keep the order that a GPU would
// guarantee, so two accesses that it might swap are a fault every time, and not now and then.
namespace simulated_gpu {

inline constexpr int kStreamsPerDevice = 4;

struct Stream {
  [[nodiscard]] int index() const { return device * kStreamsPerDevice + id; }

  int device = 0;
  // 0 is the default stream.
  int id = 0;
};

// By stream: how many of its accesses are known to have finished.
using Clock = std::array<std::int64_t, std::size_t{kDevices} * kStreamsPerDevice>;

enum class Use : std::uint8_t { kRead, kWrite };

// These are the calling thread's, as in CUDA.
[[nodiscard]] int& current_device();
[[nodiscard]] int& current_stream_id(int device);
[[nodiscard]] inline Stream current_stream(int device) {
  return {device, current_stream_id(device)};
}
// The streams beside the default one, in turn.
[[nodiscard]] Stream stream_from_pool(int device);

// Notes that `work` on `stream` uses the memory, which must be that device's or pinned. It is a
// fault if another stream's access to it, with a write on either side, may not have finished.
void access(Stream stream, Range memory, Use use, const std::string& work);

// What an event recorded now would stand for.
[[nodiscard]] Clock position_of(Stream stream);
void stream_waits_for(Stream stream, const Clock& position);
// `reason` names the wait in the counts.
void host_waits_for(const Clock& position, const std::string& reason);
[[nodiscard]] bool host_has_waited_for(const Clock& position);

// Whether a stream may still be using this pinned memory.
[[nodiscard]] bool is_in_use(Range pinned);

}  // namespace simulated_gpu
