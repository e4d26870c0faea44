#pragma once

#include "core/kernels/op_list.h"
#include "models/decoder/kernels/row_ops.h"
#include "tests/simulated_gpu/hopper.h"
#include "tests/simulated_gpu/tensors.h"

// These need the stand-ins of hopper.h first.
#include "core/kernels/cuda/hopper/triangle_kernel.h"
#include "models/decoder/kernels/hopper/attention_block.h"

// The memory that each of muond's kernels uses. `redirect` notes an op's accesses, and points the
// op at where the simulator can make them. A pointer that is left out here faults when it is used.
namespace simulated_gpu {

inline constexpr std::int64_t kWords = muond::exact_sum::kWords;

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
    if (array.data == nullptr) return;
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
  uses(op.scale, 1);
}

inline void redirect(muond::DivideOp& op, const Footprint& uses) {
  uses(op.from, op.count, Use::kRead);
  uses(op.to, op.count, Use::kWrite);
  uses(op.divisor, 1);
}

inline void redirect(muond::Factors& factors, std::int64_t count, const Footprint& uses) {
  uses(factors.data, factors.is_by_place ? factors.run : count / factors.run);
}

inline void redirect(muond::MuonOp& op, const Footprint& uses) {
  uses(op.master, op.count);
  uses(op.weight, op.count, Use::kWrite);
  uses(op.update, op.count, Use::kRead);
  redirect(op.factors, op.count, uses);
  uses(op.retained_factor, 1);
  uses(op.step_factor, 1);
  uses(op.scale, 1);
}

inline void redirect(muond::AdamOp& op, const Footprint& uses) {
  uses(op.gradient, op.count);
  uses(op.mean, op.count);
  uses(op.variance, op.count);
  uses(op.master, op.count);
  uses(op.weight, op.count, Use::kWrite);
  uses(op.scale, 1);
}

inline void redirect(muond::BlendOp& op, const Footprint& uses) {
  uses(op.from, op.count);
  uses(op.to, op.count);
  uses(op.scale, 1);
}

inline void redirect(muond::RowFactorOp& op, const Footprint& uses) {
  uses(op.master, op.count);
  uses(op.weight, op.count, Use::kWrite);
  uses(op.factors, op.count / op.cols);
  uses(op.scale, 1);
}

inline void redirect(muond::SquaredNormOp& op, const Footprint& uses) {
  uses(op.exact_sums, op.count * kWords);
  uses(op.squares, op.count);
}

inline void redirect(muond::ClipOp& op, const Footprint& uses) {
  uses(op.squares, op.parameters);
  uses(op.scale, 1);
}

inline void redirect(muond::MagmaOp& op, const Footprint& uses) {
  uses(op.exact_sums, muond::MagmaOp::kSums * kWords);
  uses(op.score, 1);
  uses(op.damping, 1);
  uses(op.scale, 1);
}

inline void redirect(muond::Neurons& neurons, const Footprint& uses) {
  uses(neurons.squares, neurons.total);
  uses(neurons.scales, neurons.total);
}

inline void redirect(muond::NeuronScaleOp& op, const Footprint& uses) {
  redirect(op.neurons, uses);
  uses(op.variance, op.neurons.total);
  uses(op.chosen_before, op.neurons.total / op.neurons_per_row + 1);
  uses(op.exact_sums, 2 * kWords);
  uses(op.scale, 1);
}

inline void redirect(muond::KeepNormOp& op, const Footprint& uses) {
  redirect(op.neurons, uses);
  uses(op.exact_sums, 2 * kWords);
  uses(op.scale, 1);
}

inline void redirect(muond::ChosenLinesOp& op, const Footprint& uses) {
  uses(op.choice.before, op.lines.total + 1);
  uses(op.choice.lines, op.lines.chosen);
  uses(op.piece, op.rows * op.cols, Use::kWrite);
  const std::int64_t reach =
      op.lines.are_rows ? op.lines.chosen * op.cols : (op.first_row + op.rows) * op.lines.chosen;
  uses(op.chosen, op.is_whole_matrix ? reach : op.count, op.goes_back ? Use::kRead : Use::kWrite);
  uses(op.scale, 1);
}

inline void redirect(muond::LineSumOp& op, const Footprint& uses) {
  uses(op.values, op.tiles.rows * op.tiles.cols);
  uses(op.sums, op.lines * muond::kLineDigits);
}

inline void redirect(muond::LineScoreOp& op, const Footprint& uses) {
  uses(op.sums, op.count * muond::kLineDigits);
  uses(op.scores, op.count);
}

inline void redirect(muond::ChooseLinesOp& op, const Footprint& uses) {
  uses(op.scores, op.lines.total);
  uses(op.before, op.lines.total + 1);
  uses(op.chosen, op.lines.chosen);
}

inline void redirect(muond::LineSquaresOp& op, const Footprint& uses) {
  uses(op.update, op.tiles.rows * op.tiles.cols, Use::kRead);
  uses(op.sums, op.lines);
}

inline void redirect(muond::LineVarianceOp& op, const Footprint& uses) {
  uses(op.state, (op.count + op.per_row - 1) / op.per_row * op.width);
  uses(op.bits, op.count);
}

inline void redirect(muond::LineScaleOp& op, const Footprint& uses) {
  uses(op.sums, 2 * op.lines);
  uses(op.scales, op.lines);
  uses(op.scale, 1);
}

inline void redirect(muond::WidenOp& op, const Footprint& uses) {
  uses(op.update, op.count, Use::kRead);
  redirect(op.factors, op.count, uses);
  uses(op.wide, op.count);
}

inline void redirect(muond::HyperballOp& op, const Footprint& uses) {
  uses(op.exact_sums, muond::HyperballOp::kSums * kWords);
  uses(op.damping, 1);
  uses(op.factors, 2);
  uses(op.refusal, 1);
  uses(op.scale, 1);
}

inline void redirect(muond::RowDotOp& op, const Footprint& uses) {
  muond::Elements other{const_cast<void*>(op.b), op.a.type};
  uses(other, op.rows * op.cols, Use::kRead);
  op.b = other.data;
  uses(op.a, op.rows * op.cols, Use::kRead);
  uses(op.exact_total, kWords);
  uses(op.per_row, op.rows);
}

template <typename T>
void redirect(muond::ops::RotateOp<T>& op, const Footprint& uses) {
  uses(op.x, (op.rows - 1) * op.x_stride + op.heads * 2 * op.half);
  uses(op.y, (op.rows - 1) * op.y_stride + op.heads * 2 * op.half);
  uses(op.cos, op.length * op.half);
  uses(op.sin, op.length * op.half);
}

template <typename T>
void redirect(muond::ops::SwigluOp<T>& op, const Footprint& uses) {
  uses(op.gate, (op.rows - 1) * op.row_stride + op.cols);
  uses(op.up, (op.rows - 1) * op.row_stride + op.cols);
  uses(op.y, op.rows * op.cols);
}

template <typename T>
void redirect(muond::ops::SwigluBackwardOp<T>& op, const Footprint& uses) {
  uses(op.gate, (op.rows - 1) * op.row_stride + op.cols);
  uses(op.up, (op.rows - 1) * op.row_stride + op.cols);
  uses(op.y_gradient, op.rows * op.cols);
}

template <typename T>
void redirect(muond::ops::CrossEntropyOp<T>& op, const Footprint& uses) {
  uses(op.logits, (op.rows - 1) * op.row_stride + op.cols);
  uses(op.targets, op.rows);
  uses(op.losses, op.rows);
}

template <typename T>
void redirect(muond::ops::MixOp<T>& op, const Footprint& uses) {
  uses(op.x, op.rows * op.choices * op.cols);
  uses(op.places, op.rows * op.choices);
  uses(op.shares, op.rows * op.choices);
  uses(op.y, op.rows * op.cols);
}

template <typename T>
void redirect(muond::ops::MixBackwardOp<T>& op, const Footprint& uses) {
  uses(op.x, op.rows * op.cols);
  uses(op.places, op.rows);
  uses(op.shares, op.rows);
  uses(op.y_gradient, op.rows / op.choices * op.cols);
  uses(op.shares_gradient, op.rows);
}

template <typename T>
void redirect(muond::ops::AddByExpertOp<T>& op, const Footprint& uses) {
  uses(op.term, op.rows * op.cols);
  uses(op.is_empty, op.rows / op.rows_per_expert);
  uses(op.sum, op.rows * op.cols);
}

inline void redirect(CUtensorMap& map, const Footprint& uses) {
  uses(map.data,
       (map.matrices - 1) * map.matrix_stride + (map.rows - 1) * map.row_stride + map.cols);
}

template <typename T>
void redirect(muond::cuda::hopper::TriangleLaunch<T>& launch, const Footprint& uses) {
  redirect(launch.a, uses);
  redirect(launch.b, uses);
  const auto use_matrices = [&](auto& x) {
    uses(x.data,
         (launch.matrices - 1) * x.matrix_stride + (launch.side - 1) * x.row_stride + launch.side);
  };
  use_matrices(launch.addend);
  use_matrices(launch.out);
}

inline void redirect(muond::cuda::hopper::AttentionLaunch& launch, const Footprint& uses) {
  for (CUtensorMap* map : {&launch.queries, &launch.keys, &launch.values, &launch.of_output})
    redirect(*map, uses);
  muond::ops::AttentionOp& op = launch.op;
  const auto use_heads = [&](muond::ops::AttentionOp::Heads& heads, std::int64_t count) {
    uses(heads.data, (op.tokens - 1) * heads.row_stride + count * op.width);
  };
  for (auto* heads : {&op.output, &op.of_output, &op.of_queries}) use_heads(*heads, op.heads);
  for (auto* heads : {&op.of_keys, &op.of_values}) use_heads(*heads, op.key_heads);
  uses(op.starts, op.parts + 1);
  uses(op.notes, std::int64_t{op.heads} * op.notes_per_head());
}

}  // namespace simulated_gpu
