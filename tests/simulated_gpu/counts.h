#pragma once

#include <cstdint>
#include <string>

// If $SIMULATED_GPU_COUNTS names a file, each step of a job appends a line of JSON to it, as
// {phase: {kind: {name: amount}}}. A phase is the innermost scope that muond has named for the
// profiler, and a step lasts from one start of the scope `forward_backward` to the next.
namespace simulated_gpu {

enum class Counted : std::uint8_t {
  // PyTorch's operators but for views and allocations, muond's kernels, and cuBLASLt's matmuls.
  kOperators,
  // Between the host and a device.
  kCopies,
  // The host waited until a stream that had work had none left.
  kDrainingWaits,
  kNcclGroups,
  // Of matmuls and attention.
  kFlops,
};

void count(Counted kind, const std::string& name, std::int64_t amount = 1);

// Call it once, before any work.
void start_counting();

}  // namespace simulated_gpu
