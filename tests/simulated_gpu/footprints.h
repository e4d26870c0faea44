#pragma once

#include "core/kernels/element_ops.h"
#include "core/kernels/exact_sum.h"
#include "core/kernels/row_ops.h"
#include "tests/simulated_gpu/tensors.h"

// The memory that each of muond's kernels uses. `redirect` notes an op's accesses, and points the
// op at where the simulator can make them. A pointer that is left out here faults when it is used.
namespace simulated_gpu {

class Footprint {
 public:
  Footprint(Stream stream, std::string work) : stream_(stream), work_(std::move(work)) {}

  // A pointer to const is read, and any other is written.
  template <typename T>
  void operator()(T*& start, std::int64_t count) const {
    if (start == nullptr) return;
    const Range memory{reinterpret_cast<const char*>(start), count * sizeof(T)};
    const Use use = std::is_const_v<T> ? Use::kRead : Use::kWrite;
    start = static_cast<T*>(reach(stream_, memory, use, work_));
  }

  void operator()(muond::Elements& array, std::int64_t count, Use use) const {
    const Range memory{static_cast<const char*>(array.data), count * c10::elementSize(array.type)};
    array.data = reach(stream_, memory, use, work_);
  }

 private:
  Stream stream_;
  std::string work_;
};

inline void redirect(muond::MomentumOp& op, const Footprint& uses) {
  uses(op.gradient, op.count);
  uses(op.momentum, op.count);
  uses(op.direction, op.count, Use::kWrite);
}

inline void redirect(muond::DivideOp& op, const Footprint& uses) {
  uses(op.from, op.count, Use::kRead);
  uses(op.to, op.count, Use::kWrite);
  uses(op.divisor, 1);
}

inline void redirect(muond::MuonOp& op, const Footprint& uses) {
  uses(op.master, op.count);
  uses(op.weight, op.count, Use::kWrite);
  uses(op.update, op.count, Use::kRead);
  uses(op.neuron_scale, op.count / op.neuron_size);
}

inline void redirect(muond::AdamOp& op, const Footprint& uses) {
  uses(op.gradient, op.count);
  uses(op.mean, op.count);
  uses(op.variance, op.count);
  uses(op.master, op.count);
  uses(op.weight, op.count, Use::kWrite);
}

inline void redirect(muond::RowDotOp& op, const Footprint& uses) {
  muond::Elements other{const_cast<void*>(op.b), op.a.type};
  uses(other, op.rows * op.cols, Use::kRead);
  op.b = other.data;
  uses(op.a, op.rows * op.cols, Use::kRead);
  uses(op.exact_total, muond::exact_sum::kWords);
  uses(op.per_row, op.rows);
}

template <typename T>
void redirect(muond::ops::RotateOp<T>& op, const Footprint& uses) {
  uses(op.x, op.rows * op.heads * 2 * op.half);
  uses(op.y, op.rows * op.heads * 2 * op.half);
  uses(op.cos, op.length * op.half);
  uses(op.sin, op.length * op.half);
}

template <typename T>
void redirect(muond::ops::SwigluOp<T>& op, const Footprint& uses) {
  uses(op.gate, op.rows * op.cols);
  uses(op.up, op.rows * op.cols);
  uses(op.y, op.rows * op.cols);
}

template <typename T>
void redirect(muond::ops::SwigluBackwardOp<T>& op, const Footprint& uses) {
  uses(op.gate, op.rows * op.cols);
  uses(op.up, op.rows * op.cols);
  uses(op.y_gradient, op.rows * op.cols);
}

template <typename T>
void redirect(muond::ops::CrossEntropyOp<T>& op, const Footprint& uses) {
  uses(op.logits, (op.rows - 1) * op.row_stride + op.cols);
  uses(op.targets, op.rows);
  uses(op.losses, op.rows);
}

}  // namespace simulated_gpu
