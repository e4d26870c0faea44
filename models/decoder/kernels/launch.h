#pragma once

#include <cuda_runtime_api.h>

#include "models/decoder/kernels/attention_op.h"
#include "models/decoder/kernels/row_ops.h"

namespace muond::cuda {

// Launches one thread block for each row.
[[nodiscard]] cudaError_t launch(const RowOp& op, cudaStream_t stream);

// Only for a card of compute capability 9.0.
[[nodiscard]] cudaError_t launch(const ops::AttentionOp& op, cudaStream_t stream);

}  // namespace muond::cuda
