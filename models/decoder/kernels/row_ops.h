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
//
// A body or a term handles a `run` of neighbours, which is OneElement or EightElements.
// `layout_of(op)` says whether runs of eight are possible.
namespace muond::ops {

struct RowLayout {
  // `starts` are the arrays, and `strides` the distances in them at which runs begin.
  RowLayout(std::int64_t elements, std::initializer_list<const void*> starts,
            std::initializer_list<std::int64_t> strides)
      : elements(elements) {
    for (const void* start : starts)
      has_eights &= reinterpret_cast<std::uintptr_t>(start) % 16 == 0;
    for (const std::int64_t stride : strides) has_eights &= stride % 8 == 0;
  }

  // How many places a row's threads share.
  std::int64_t elements;
  bool has_eights = true;
};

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
  // It may be `x`.
  T* y;
  std::int64_t y_stride;
};

template <typename T>
RowLayout layout_of(const RotateOp<T>& op) {
  return {op.heads * op.half, {op.x, op.y, op.cos, op.sin}, {op.half, op.x_stride, op.y_stride}};
}

template <typename T, typename Threads>
C10_HOST_DEVICE void run_row(const RotateOp<T> op, std::int64_t row, Threads threads) {
  const std::int64_t angles = row % op.length * op.half;
  const T* const x = op.x + row * op.x_stride;
  T* const y = op.y + row * op.y_stride;
  threads.each(op.heads, op.half, [=](auto run, std::int64_t head, std::int64_t i) {
    const std::int64_t at = head * 2 * op.half + i;
    const auto first = run.get(x + at);
    const auto second = run.get(x + at + op.half);
    const auto sin = op.direction * run.get(op.sin + angles + i);
    put(y + at, first * run.get(op.cos + angles + i) - second * sin);
    put(y + at + op.half, second * run.get(op.cos + angles + i) + first * sin);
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

template <typename T>
RowLayout layout_of(const SwigluOp<T>& op) {
  return {op.cols, {op.gate, op.up, op.y}, {op.cols, op.row_stride}};
}

template <typename T, typename Threads>
C10_HOST_DEVICE void run_row(const SwigluOp<T> op, std::int64_t row, Threads threads) {
  threads.each(1, op.cols, [=](auto run, std::int64_t, std::int64_t i) {
    const std::int64_t at = row * op.row_stride + i;
    const auto gate = run.get(op.gate + at);
    put(op.y + row * op.cols + i, gate * sigmoid(gate) * run.get(op.up + at));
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

template <typename T>
RowLayout layout_of(const SwigluBackwardOp<T>& op) {
  return {op.cols, {op.gate, op.up, op.y_gradient}, {op.cols, op.row_stride}};
}

template <typename T, typename Threads>
C10_HOST_DEVICE void run_row(const SwigluBackwardOp<T> op, std::int64_t row, Threads threads) {
  threads.each(1, op.cols, [=](auto run, std::int64_t, std::int64_t i) {
    const std::int64_t at = row * op.row_stride + i;
    const auto gate = run.get(op.gate + at);
    const auto up = run.get(op.up + at);
    const auto open = sigmoid(gate);
    const auto passed = run.get(op.y_gradient + row * op.cols + i) * open;
    put(op.gate + at, passed * up * (1.0F + gate * (1.0F - open)));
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

template <typename T>
RowLayout layout_of(const CrossEntropyOp<T>& op) {
  return {op.cols, {op.logits}, {op.row_stride}};
}

template <typename T, typename Threads>
C10_HOST_DEVICE void run_row(const CrossEntropyOp<T> op, std::int64_t row, Threads threads) {
  T* const logits = op.logits + row * op.row_stride;
  const std::int64_t target = op.targets[row];
  if (target < 0) {
    op.losses[row] = 0;
    threads.each(1, op.cols,
                 [=](auto run, std::int64_t, std::int64_t i) { put(logits + i, run.all(0)); });
    return;
  }
  const float wanted = get(logits + target);
  const float largest =
      threads.largest(op.cols, [=](auto run, std::int64_t i) { return run.get(logits + i); });
  const auto weight = [=](auto run, std::int64_t i) {
    return softmax_weight(run.get(logits + i) - largest);
  };
  const auto total = threads.sum(op.cols, weight);
  op.losses[row] = static_cast<float>(std::log(total) - (wanted - largest));
  if (!op.to_gradient) return;
  const auto share = static_cast<float>(1 / total);
  const auto hit = static_cast<std::int32_t>(target);
  threads.each(1, op.cols, [=](auto run, std::int64_t, std::int64_t i) {
    put(logits + i, weight(run, i) * share - run.one_at(i, hit));
  });
}

// A token's row of y is the sum of its `choices` rows of x, each times its share, in that order.
template <typename T>
struct MixOp {
  std::int64_t rows;
  std::int64_t cols;
  std::int64_t choices;
  const T* x;
  // Both are [rows, choices]. Null shares are all 1.
  const std::int64_t* places;
  const float* shares;
  T* y;
};

template <typename T>
RowLayout layout_of(const MixOp<T>& op) {
  return {op.cols, {op.x, op.y}, {op.cols}};
}

template <typename T, typename Threads>
C10_HOST_DEVICE void run_row(const MixOp<T> op, std::int64_t row, Threads threads) {
  threads.each(1, op.cols, [=](auto run, std::int64_t, std::int64_t i) {
    auto sum = run.all(0);
    for (std::int64_t choice = row * op.choices; choice < (row + 1) * op.choices; ++choice) {
      const float share = op.shares != nullptr ? op.shares[choice] : 1;
      sum = sum + share * run.get(op.x + op.places[choice] * op.cols + i);
    }
    put(op.y + row * op.cols + i, sum);
  });
}

// Replaces MixOp's x by its gradient. It has a row for each choice of each token.
template <typename T>
struct MixBackwardOp {
  std::int64_t rows;
  std::int64_t cols;
  std::int64_t choices;
  T* x;
  const std::int64_t* places;
  const float* shares;
  const T* y_gradient;
  float* shares_gradient;
};

template <typename T>
RowLayout layout_of(const MixBackwardOp<T>& op) {
  return {op.cols, {op.x, op.y_gradient}, {op.cols}};
}

template <typename T, typename Threads>
C10_HOST_DEVICE void run_row(const MixBackwardOp<T> op, std::int64_t row, Threads threads) {
  T* const x = op.x + op.places[row] * op.cols;
  const T* const passed = op.y_gradient + row / op.choices * op.cols;
  const float share = op.shares[row];
  op.shares_gradient[row] = static_cast<float>(threads.sum(
      op.cols, [=](auto run, std::int64_t i) { return run.get(x + i) * run.get(passed + i); }));
  threads.each(1, op.cols, [=](auto run, std::int64_t, std::int64_t i) {
    put(x + i, share * run.get(passed + i));
  });
}

// Adds each expert's rows of `term` to the FP32 `sum`, or with `starts_sum`, puts them there. An
// empty expert's rows count as zeros, whatever they hold.
template <typename T>
struct AddByExpertOp {
  std::int64_t rows;
  std::int64_t cols;
  std::int64_t rows_per_expert;
  const T* term;
  const bool* is_empty;
  bool starts_sum;
  float* sum;
};

template <typename T>
RowLayout layout_of(const AddByExpertOp<T>& op) {
  return {op.cols, {op.term, op.sum}, {op.cols}};
}

template <typename T, typename Threads>
C10_HOST_DEVICE void run_row(const AddByExpertOp<T> op, std::int64_t row, Threads threads) {
  const bool is_empty = op.is_empty[row / op.rows_per_expert];
  threads.each(1, op.cols, [=](auto run, std::int64_t, std::int64_t i) {
    const std::int64_t at = row * op.cols + i;
    const auto term = is_empty ? run.all(0) : run.get(op.term + at);
    put(op.sum + at, op.starts_sum ? term : run.get(op.sum + at) + term);
  });
}

// Only a GPU's experts use the last three, in BF16.
template <typename... T>
using RowOpsOf =
    std::variant<RotateOp<T>..., SwigluOp<T>..., SwigluBackwardOp<T>..., CrossEntropyOp<T>...,
                 MixOp<c10::BFloat16>, MixBackwardOp<c10::BFloat16>, AddByExpertOp<c10::BFloat16>>;

}  // namespace muond::ops

namespace muond {

using RowOp = ops::RowOpsOf<float, c10::BFloat16>;

}  // namespace muond
