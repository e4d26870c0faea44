// The product's .cu files, compiled as C++, and the launch that runs them.
#include <c10/util/Type.h>
#include <cuda_runtime.h>

#include "tests/simulated_gpu/hopper.h"

// NOLINTBEGIN(bugprone-suspicious-include)
#include "core/kernels/cuda/hopper/symmetric_matmul.cu"
#include "core/kernels/cuda/launch.cu"
#include "models/decoder/kernels/hopper/launch_attention.cu"
#include "models/decoder/kernels/launch_rows.cu"
// NOLINTEND(bugprone-suspicious-include)

#include "tests/simulated_gpu/counts.h"
#include "tests/simulated_gpu/faults.h"
#include "tests/simulated_gpu/footprints.h"
#include "tests/simulated_gpu/stream_handles.h"

namespace simulated_gpu {
namespace {

template <typename Op>
Footprint begin_launch(const cudaLaunchConfig_t& config) {
  const std::string name = c10::demangle_type<Op>();
  const Stream stream = stream_of(config.stream);
  if (stream.device != current_device()) fault(name, " was launched on another device's stream");
  count(Counted::kOperators, name);
  return {stream, name};
}

template <typename Op>
void launch(const cudaLaunchConfig_t& config, void (*kernel)(const muond::cuda::TiledOp<Op>*, int),
            const muond::cuda::TiledOp<Op>* table, int ops) {
  const Footprint uses = begin_launch<Op>(config);
  uses(table, ops);
  std::vector<muond::cuda::TiledOp<Op>> copy(table, table + ops);
  for (auto& entry : copy) redirect(entry.op, uses);
  run_grid(config.gridDim.x, config.blockDim.x, [&] { kernel(copy.data(), ops); });
}

template <typename Op>
void launch(const cudaLaunchConfig_t& config, void (*kernel)(Op), Op op) {
  redirect(op, begin_launch<Op>(config));
  muond::cuda::hopper::reserve_shared_memory(config.dynamicSmemBytes);
  if (has_defect("row_kernels") && config.gridDim.x > 1)
    return run_grid(config.gridDim.x - 1, config.blockDim.x, [&] { kernel(op); });
  run_grid(config.gridDim.x, config.blockDim.x, [&] { kernel(op); });
}

}  // namespace
}  // namespace simulated_gpu

template <typename... Parameters, typename... Arguments>
// NOLINTNEXTLINE(readability-identifier-naming)
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  simulated_gpu::launch(*config, kernel, arguments...);
  return cudaSuccess;
}
