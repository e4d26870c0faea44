#pragma once

#include <torch/headeronly/core/ScalarType.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cmath>
#include <cstdint>

#include "core/ops/gradient_scale.h"

// The optimizer's element-wise arithmetic, written once for the CPU and the GPU. Each op is one
// pass over memory. It uses only operations that IEEE 754 rounds one way, and is compiled without
// contraction, so an element's result depends on neither its place in a shard nor the processor.
//
// `run(op, loop)` calls `loop(body)`, and the loop calls `body(i)` for its share of [0, op.count).
namespace muond {

// An array of FP32, BF16 or FP16.
struct Elements {
  void* data = nullptr;
  c10::ScalarType type = c10::ScalarType::Float;
};

template <typename Use>
C10_HOST_DEVICE void with_pointer(Elements elements, Use use) {
  if (elements.type == c10::ScalarType::BFloat16) {
    use(static_cast<c10::BFloat16*>(elements.data));
  } else if (elements.type == c10::ScalarType::Half) {
    use(static_cast<c10::Half*>(elements.data));
  } else {
    use(static_cast<float*>(elements.data));
  }
}

// Calls `body(i, i / cols, i % cols)`. A CPU's loop has a way to do that without dividing.
template <typename Loop, typename Body>
C10_HOST_DEVICE void by_rows(Loop loop, std::int64_t cols, Body body) {
  if constexpr (requires { Loop::kHasRows; }) {
    loop.by_rows(cols, body);
  } else {
    loop([=](std::int64_t i) { body(i, i / cols, i % cols); });
  }
}

// A factor on each run of `run` elements, or with `is_by_place`, on each place within the runs.
struct Factors {
  const float* data = nullptr;
  std::int64_t run = 1;
  bool is_by_place = false;
};

// Calls `body(i, values[i] times its factor)`.
template <typename Loop, typename Body>
C10_HOST_DEVICE void with_factors(Loop loop, Elements elements, Factors factors, Body body) {
  with_pointer(elements, [=](const auto* values) {
    if (factors.data == nullptr) {
      loop([=](std::int64_t i) { body(i, static_cast<float>(values[i])); });
    } else if (factors.is_by_place) {
      by_rows(loop, factors.run, [=](std::int64_t i, std::int64_t /*run*/, std::int64_t place) {
        body(i, static_cast<float>(values[i]) * factors.data[place]);
      });
    } else {
      by_rows(loop, factors.run, [=](std::int64_t i, std::int64_t run, std::int64_t /*place*/) {
        body(i, static_cast<float>(values[i]) * factors.data[run]);
      });
    }
  });
}

// Clips the gradient, updates the momentum, and stores the direction to orthogonalize, if that has
// data.
struct MomentumOp {
  std::int64_t count;
  const float* gradient;
  float* momentum;
  Elements direction;
  const GradientScale* scale;
  // momentum = keep * momentum + take * gradient
  float keep;
  float take;
  // direction = from_gradient * gradient + from_momentum * momentum
  float from_gradient;
  float from_momentum;
};

template <typename Loop>
C10_HOST_DEVICE void run(const MomentumOp op, Loop loop) {
  if (!op.scale->is_finite) return;
  const auto gradient_factor = static_cast<float>(op.scale->factor);
  const auto update = [=](std::int64_t i) {
    const float gradient = gradient_factor * op.gradient[i];
    const float momentum = op.keep * op.momentum[i] + op.take * gradient;
    op.momentum[i] = momentum;
    return op.from_gradient * gradient + op.from_momentum * momentum;
  };
  if (op.direction.data == nullptr) return loop(update);
  with_pointer(op.direction,
               [=](auto* direction) { loop([=](std::int64_t i) { direction[i] = update(i); }); });
}

// Divides a matrix by a number that is already on its device. `to` may be `from`'s own memory.
struct DivideOp {
  std::int64_t count;
  Elements from;
  Elements to;
  const double* divisor;
};

template <typename Loop>
C10_HOST_DEVICE void run(const DivideOp op, Loop loop) {
  const auto divisor = static_cast<float>(*op.divisor);
  with_pointer(op.from, [=](const auto* from) {
    with_pointer(op.to, [=](auto* to) {
      loop([=](std::int64_t i) { to[i] = static_cast<float>(from[i]) / divisor; });
    });
  });
}

// Decays a master, applies the orthogonalized update, and stores the weight that the model reads.
struct MuonOp {
  std::int64_t count;
  float* master;
  Elements weight;
  Elements update;
  const GradientScale* scale;
  double step_size;
  // A variant's factor on the step size; or null.
  const double* step_factor;
  float retained;  // 1 - lr * weight_decay
  bool cautious;
  // A variant's factors on the update, and its factor on `retained`; or null.
  Factors factors;
  const double* retained_factor;
};

template <typename Loop>
C10_HOST_DEVICE void run(const MuonOp op, Loop loop) {
  if (!op.scale->is_finite) return;
  const auto step_size =
      static_cast<float>(op.step_size * (op.step_factor != nullptr ? *op.step_factor : 1));
  const auto usual =
      static_cast<float>(op.retained * (op.retained_factor != nullptr ? *op.retained_factor : 1));
  const float retained_against = op.cautious ? 1.0F : usual;
  with_pointer(op.weight, [=](auto* weight) {
    with_factors(loop, op.update, op.factors, [=](std::int64_t i, float update) {
      const float old = op.master[i];
      const float retained = old * update >= 0 ? usual : retained_against;
      const float master = old * retained - step_size * update;
      op.master[i] = master;
      weight[i] = master;
    });
  });
}

// Clips the gradient, and makes a whole AdamW step.
struct AdamOp {
  std::int64_t count;
  const float* gradient;
  float* mean;
  float* variance;
  float* master;
  Elements weight;
  const GradientScale* scale;
  float beta1;
  float beta2;
  float one_less_beta1;
  float one_less_beta2;
  float step_size;        // lr / (1 - beta1^t)
  float root_correction;  // sqrt(1 - beta2^t)
  float eps;
  float retained;
  bool cautious;
  // See Conventions::cautious_compares_signs.
  bool cautious_by_sign;
};

template <typename Loop>
C10_HOST_DEVICE void run(const AdamOp op, Loop loop) {
  if (!op.scale->is_finite) return;
  const auto gradient_factor = static_cast<float>(op.scale->factor);
  const float retained_against = op.cautious ? 1.0F : op.retained;
  const float retained_at_zero = op.cautious_by_sign ? retained_against : op.retained;
  with_pointer(op.weight, [=](auto* weight) {
    loop([=](std::int64_t i) {
      const float gradient = gradient_factor * op.gradient[i];
      const float old = op.master[i];
      const float mean = op.beta1 * op.mean[i] + op.one_less_beta1 * gradient;
      const float variance = op.beta2 * op.variance[i] + op.one_less_beta2 * gradient * gradient;
      const float if_signs_differ = old * mean >= 0 ? retained_at_zero : retained_against;
      const float retained = (old >= 0) == (mean >= 0) ? op.retained : if_signs_differ;
      const float master =
          old * retained - op.step_size * (mean / (sqrtf(variance) / op.root_correction + op.eps));
      op.mean[i] = mean;
      op.variance[i] = variance;
      op.master[i] = master;
      weight[i] = master;
    });
  });
}

// to = keep * to + take * from. With a `keep` of 0, `to` may hold anything before.
struct BlendOp {
  std::int64_t count;
  float* to;
  const float* from;
  float keep;
  float take;
  const GradientScale* scale;
};

template <typename Loop>
C10_HOST_DEVICE void run(const BlendOp op, Loop loop) {
  if (!op.scale->is_finite) return;
  if (op.keep == 0) return loop([=](std::int64_t i) { op.to[i] = op.take * op.from[i]; });
  loop([=](std::int64_t i) { op.to[i] = op.keep * op.to[i] + op.take * op.from[i]; });
}

// Multiplies each row of a master by its factor, and stores the weight that the model reads.
struct RowFactorOp {
  std::int64_t count;
  std::int64_t cols;
  float* master;
  Elements weight;
  const float* factors;
  const GradientScale* scale;
};

template <typename Loop>
C10_HOST_DEVICE void run(const RowFactorOp op, Loop loop) {
  if (!op.scale->is_finite) return;
  with_pointer(op.weight, [=](auto* weight) {
    loop([=](std::int64_t i) { weight[i] = op.master[i] *= op.factors[i / op.cols]; });
  });
}

// Forms the dot product of each row of `a` with the same row of `b`, in FP64 and in one fixed
// order: element i goes to partial sum i mod kDotLanes, and the partial sums fold in halves.
struct RowDotOp {
  std::int64_t rows;
  std::int64_t cols;
  Elements a;
  const void* b;  // Of `a`'s type.
  // Either may be null.
  std::int64_t* exact_total;
  double* per_row;
};

inline constexpr int kDotLanes = 32;

}  // namespace muond
