#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "core/ops/exact_sum.h"

// The ops that turn a step's gradient norms into its clip factor. They run on the device, so that
// the host can enqueue the update without waiting for the norm. element_ops.h explains `run`.
namespace muond {

struct GradientScale {
  // Before clipping.
  double norm;
  double clip_factor;
  // What the update multiplies the summed gradients by: the clip factor over the divisor.
  double factor;
  // If it is false, the ops that are given this scale change nothing.
  bool is_finite;
};

// Whether a parameter's gradient counts as finite, given its squared norm. FP32 must hold that too,
// since an infinite variance would stop an AdamW weight for good.
[[nodiscard]] C10_HOST_DEVICE inline bool is_finite(double square, double clip_factor) {
  return square * clip_factor * clip_factor <= FLT_MAX;
}

// Each parameter's squared gradient norm after the division, from its exact sum.
struct SquaredNormOp {
  std::int64_t count;
  const std::int64_t* exact_sums;
  double divisor;
  double* squares;
};

template <typename Loop>
C10_HOST_DEVICE void run(const SquaredNormOp op, Loop loop) {
  loop([=](std::int64_t i) {
    op.squares[i] =
        exact_sum::value(op.exact_sums + i * exact_sum::kWords) / (op.divisor * op.divisor);
  });
}

struct ClipOp {
  static constexpr std::int64_t count = 1;  // NOLINT(readability-identifier-naming)
  std::int64_t parameters;
  const double* squares;
  double divisor;
  // 0 for no clipping.
  double max_norm;
  GradientScale* scale;
};

template <typename Loop>
C10_HOST_DEVICE void run(const ClipOp op, Loop loop) {
  loop([=](std::int64_t /*only*/) {
    double total = 0;
    double largest = 0;
    for (std::int64_t i = 0; i < op.parameters; ++i) {
      total += op.squares[i];
      if (op.squares[i] > largest) largest = op.squares[i];
    }
    const double norm = sqrt(total);
    const double allowed = op.max_norm / (norm + 1e-6);
    const double clip_factor = op.max_norm > 0 && allowed < 1 ? allowed : 1;
    // An exact sum is NaN if any term was not finite.
    *op.scale = {norm, clip_factor, clip_factor / op.divisor,
                 total >= 0 && is_finite(largest, clip_factor)};
  });
}

}  // namespace muond
