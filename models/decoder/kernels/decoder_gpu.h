#pragma once

#include "models/decoder/kernels/attention_op.h"
#include "models/decoder/kernels/row_ops.h"

namespace muond::ops {

// What libmuond_decoder_cuda.so holds. All calls work on the current device, in its current stream,
// and wait for nothing.
class DecoderGpu {
 public:
  virtual ~DecoderGpu() = default;

  virtual void run(const RowOp& op) const = 0;
  // Only Hopper runs an AttentionOp.
  [[nodiscard]] virtual bool is_hopper() const = 0;
  virtual void run(const AttentionOp& op) const = 0;
};

// The first call loads the library.
[[nodiscard]] const DecoderGpu& decoder_gpu();

}  // namespace muond::ops
