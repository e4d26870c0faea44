#pragma once

#include <cmath>
#include <variant>

#include "models/decoder/kernels/scalar_maths.h"

// The decoder's fused arithmetic, written once for the CPU and the GPU. It reads and writes T,
// which is FP32 or BF16, and computes in FP32.
//
// `run_row(op, row, threads)` is called by all of `threads`: a vector's lanes, or a GPU block's
// threads. They share the work of `threads.each(rows, cols, body)`, and all get the result of
// `threads.sum(count, term)` and `threads.largest(count, term)`, which they leave together.
namespace muond::ops {

// Turns the pairs (i, i + half) of one position's heads. A `direction` of -1 turns them back.
template <typename T>
struct RotateOp {
  std::int64_t rows;
  std::int64_t length;
  std::int64_t heads;
  std::int64_t half;
  const T* x;
  std::int64_t x_stride;
  // [length, half]
  const float* cos;
  const float* sin;
  float direction;
  T* y;
};

template <typename T, typename Threads>
C10_HOST_DEVICE void run_row(const RotateOp<T> op, std::int64_t row, Threads threads) {
  const std::int64_t angles = row % op.length * op.half;
  threads.each(op.heads, op.half, [=](std::int64_t head, std::int64_t i) {
    const std::int64_t in_row = head * 2 * op.half + i;
    const std::int64_t at = row * op.heads * 2 * op.half + in_row;
    const float first = get(op.x + row * op.x_stride + in_row);
    const float second = get(op.x + row * op.x_stride + in_row + op.half);
    const float sin = op.direction * op.sin[angles + i];
    put(op.y + at, first * op.cos[angles + i] - second * sin);
    put(op.y + at + op.half, second * op.cos[angles + i] + first * sin);
  });
}

// y = silu(gate) * up
template <typename T>
struct SwigluOp {
  std::int64_t rows;
  std::int64_t cols;
  // The stride of `gate` and `up`.
  std::int64_t row_stride;
  const T* gate;
  const T* up;
  T* y;
};

template <typename T, typename Threads>
C10_HOST_DEVICE void run_row(const SwigluOp<T> op, std::int64_t row, Threads threads) {
  threads.each(1, op.cols, [=](std::int64_t, std::int64_t i) {
    const std::int64_t at = row * op.row_stride + i;
    put(op.y + row * op.cols + i, get(op.gate + at) * sigmoid(get(op.gate + at)) * get(op.up + at));
  });
}

// Replaces the gate and up values by their gradients.
template <typename T>
struct SwigluBackwardOp {
  std::int64_t rows;
  std::int64_t cols;
  // The stride of `gate` and `up`.
  std::int64_t row_stride;
  T* gate;
  T* up;
  const T* y_gradient;
};

template <typename T, typename Threads>
C10_HOST_DEVICE void run_row(const SwigluBackwardOp<T> op, std::int64_t row, Threads threads) {
  threads.each(1, op.cols, [=](std::int64_t, std::int64_t i) {
    const std::int64_t at = row * op.row_stride + i;
    const float gate = get(op.gate + at);
    const float open = sigmoid(gate);
    const float passed = get(op.y_gradient + row * op.cols + i) * open;
    put(op.gate + at, passed * get(op.up + at) * (1 + gate * (1 - open)));
    put(op.up + at, passed * gate);
  });
}

// Each row's cross-entropy, which is 0 for a negative target. With `to_gradient` it replaces the
// logits by its gradient.
template <typename T>
struct CrossEntropyOp {
  std::int64_t rows;
  std::int64_t cols;
  std::int64_t row_stride;
  T* logits;
  // Each is below `cols`.
  const std::int64_t* targets;
  bool to_gradient;
  float* losses;
};

template <typename T, typename Threads>
C10_HOST_DEVICE void run_row(const CrossEntropyOp<T> op, std::int64_t row, Threads threads) {
  T* const logits = op.logits + row * op.row_stride;
  const std::int64_t target = op.targets[row];
  if (target < 0) {
    op.losses[row] = 0;
    threads.each(1, op.cols, [=](std::int64_t, std::int64_t i) { put(logits + i, 0); });
    return;
  }
  const float wanted = get(logits + target);
  const float largest = threads.largest(op.cols, [=](std::int64_t i) { return get(logits + i); });
  const double total = threads.sum(
      op.cols, [=](std::int64_t i) { return softmax_weight(get(logits + i) - largest); });
  op.losses[row] = static_cast<float>(std::log(total) - (wanted - largest));
  if (!op.to_gradient) return;
  const auto share = static_cast<float>(1 / total);
  const auto hit = static_cast<std::int32_t>(target);
  threads.each(1, op.cols, [=](std::int64_t, std::int64_t i) {
    put(logits + i, softmax_weight(get(logits + i) - largest) * share -
                        (static_cast<std::int32_t>(i) == hit ? 1.0F : 0.0F));
  });
}

template <typename... T>
using RowOpsOf =
    std::variant<RotateOp<T>..., SwigluOp<T>..., SwigluBackwardOp<T>..., CrossEntropyOp<T>...>;

}  // namespace muond::ops

namespace muond {

using RowOp = ops::RowOpsOf<float, c10::BFloat16>;

}  // namespace muond
