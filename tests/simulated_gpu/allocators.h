#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include "tests/simulated_gpu/address_space.h"

namespace simulated_gpu {

// Like PyTorch's, it hands a freed block straight back to the stream that allocated it, unless
// `record_stream` has named another. A new block holds NaNs.
[[nodiscard]] c10::DeviceAllocator& device_allocator();

// Like PyTorch's, it reuses a freed block only once the streams have finished with it.
[[nodiscard]] c10::Allocator& pinned_allocator();

// Whether the range lies within one block that has not been freed.
[[nodiscard]] bool is_allocated(Range memory);

}  // namespace simulated_gpu
