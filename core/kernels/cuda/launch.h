#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "core/kernels/op_list.h"

// The few entry points that nvcc compiles, kept free of ATen so that it compiles them quickly.
namespace muond::cuda {

// A launch covers many ops of different sizes. Each is cut into tiles, one per thread block.
inline constexpr std::int64_t kTileElements = 8192;
inline constexpr int kBlockThreads = 256;

template <typename Op>
struct TiledOp {
  Op op;
  std::int64_t first_tile;
};

// A whole number of rows for each of a block's warps.
[[nodiscard]] C10_HOST_DEVICE inline std::int64_t rows_per_tile(const RowDotOp& op) {
  constexpr std::int64_t kWarps = kBlockThreads / kDotLanes;
  const std::int64_t each = kTileElements / kWarps / (op.cols < kDotLanes ? kDotLanes : op.cols);
  return kWarps * (each < 1 ? 1 : each);
}

template <typename Op>
[[nodiscard]] std::int64_t tile_count(const Op& op) {
  return (op.count + kTileElements - 1) / kTileElements;
}

[[nodiscard]] inline std::int64_t tile_count(const RowDotOp& op) {
  return (op.rows + rows_per_tile(op) - 1) / rows_per_tile(op);
}

[[nodiscard]] inline cudaLaunchConfig_t grid_of(std::int64_t blocks, cudaStream_t stream) {
  cudaLaunchConfig_t config{};
  config.gridDim = static_cast<unsigned>(blocks);
  config.blockDim = kBlockThreads;
  config.stream = stream;
  return config;
}

// `table` is on the device, and has a TiledOp for each of `ops`, sorted by `first_tile`.
[[nodiscard]] cudaError_t launch(const OpList& ops, const void* table, std::int64_t tiles,
                                 cudaStream_t stream);

}  // namespace muond::cuda
