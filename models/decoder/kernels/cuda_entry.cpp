// The entry of libmuond_decoder_cuda.so, which row_kernels.cpp loads for the first op on a GPU.
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

#include "models/decoder/kernels/launch_rows.h"

extern "C" void muond_decoder_cuda_entry(const muond::RowOp& op) {
  C10_CUDA_CHECK(muond::cuda::launch(op, c10::cuda::getCurrentCUDAStream()));
}
