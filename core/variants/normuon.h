#pragma once

#include "core/variants/variant.h"
#include "muond/settings.h"

// NorMuon: evens out the neurons of an orthogonalized update, and keeps the update's norm.
namespace muond {

// One piece's neurons, in `count` groups of `group`; the last group may be shorter.
struct Neurons {
  [[nodiscard]] C10_HOST_DEVICE std::int64_t end_of(std::int64_t index) const {
    return (index + 1) * group < total ? (index + 1) * group : total;
  }

  std::int64_t total;
  std::int64_t group;
  // By neuron: the update's sum of squares, and the factor that NorMuon gives it.
  const double* squares;
  float* scales;
};

inline constexpr double kNormuonEps = 1e-8;

// Updates each neuron's mean square, and makes its scale the inverse root of that.
struct NeuronScaleOp {
  std::int64_t count;
  Neurons neurons;
  double neuron_size;
  double beta2;
  float* variance;
  // Two exact sums of the piece's matrix: its update's squared norm, before and after the scales.
  std::int64_t* exact_sums;
  // If only some rows were chosen, only theirs move: a LineChoice's `before`, from the piece's
  // first row on, and a row's neurons.
  const int* chosen_before;
  std::int64_t neurons_per_row;
  const GradientScale* scale;
};

template <typename Loop>
C10_HOST_DEVICE void run(const NeuronScaleOp op, Loop loop) {
  if (!op.scale->is_finite) return;
  loop([=](std::int64_t index) {
    std::int64_t sums[2 * exact_sum::kWords] = {};
    for (std::int64_t n = index * op.neurons.group; n < op.neurons.end_of(index); ++n) {
      const double square = op.neurons.squares[n];
      const std::int64_t row = n / op.neurons_per_row;
      const bool moves =
          op.chosen_before == nullptr || op.chosen_before[row + 1] > op.chosen_before[row];
      const auto variance = static_cast<float>(
          op.variance[n] + (moves ? 1 - op.beta2 : 0) * (square / op.neuron_size - op.variance[n]));
      const auto scale = static_cast<float>(1 / (sqrt(double{variance}) + kNormuonEps));
      op.variance[n] = variance;
      op.neurons.scales[n] = scale;
      exact_sum::add_to(sums, square);
      exact_sum::add_to(sums + exact_sum::kWords, square * scale * scale);
    }
    for (int word = 0; word < 2 * exact_sum::kWords; ++word)
      exact_sum::add_atomically(op.exact_sums + word, sums[word]);
  });
}

// Multiplies the scales by the factor that gives the update its norm back.
struct KeepNormOp {
  std::int64_t count;
  Neurons neurons;
  // NeuronScaleOp's, over all ranks. If it is null, each group keeps its own norm.
  const std::int64_t* exact_sums;
  const GradientScale* scale;
};

template <typename Loop>
C10_HOST_DEVICE void run(const KeepNormOp op, Loop loop) {
  if (!op.scale->is_finite) return;
  loop([=](std::int64_t index) {
    const std::int64_t first = index * op.neurons.group;
    const std::int64_t end = op.neurons.end_of(index);
    float* const scales = op.neurons.scales;
    double before = 0;
    double after = 0;
    if (op.exact_sums != nullptr) {
      before = exact_sum::value(op.exact_sums);
      after = exact_sum::value(op.exact_sums + exact_sum::kWords);
    } else {
      for (std::int64_t n = first; n < end; ++n) {
        before += op.neurons.squares[n];
        after += op.neurons.squares[n] * scales[n] * scales[n];
      }
    }
    const double factor = sqrt(before) / fmax(sqrt(after), kNormuonEps);
    for (std::int64_t n = first; n < end; ++n) scales[n] = static_cast<float>(scales[n] * factor);
  });
}

class NorMuon final : public Variant {
 public:
  using Ops = std::tuple<NeuronScaleOp, KeepNormOp>;
  static constexpr StateKind kVariance{"neuron_variance", "NorMuon rows", StateKind::Per::kNeuron};

  explicit NorMuon(double beta2) : beta2_(beta2) {}

  [[nodiscard]] static std::optional<NorMuon> from(const MuonSettings& muon) {
    return muon.normuon_beta2 && muon.normuon_side == NormuonSide::kRows
               ? std::optional(NorMuon(*muon.normuon_beta2))
               : std::nullopt;
  }

  [[nodiscard]] std::vector<StateKind> state() const override { return {kVariance}; }

  void after_newton_schulz(VariantStep& step) const override {
    // So many neurons share one thread's atomic additions to their matrix's sums.
    constexpr std::int64_t kNeuronsOfAThread = 32;
    std::int64_t all_neurons = 0;
    for (const VariantStep::Piece& piece : step.pieces) all_neurons += neurons_of(piece);
    auto* squares = step.scratch<double>(all_neurons);
    auto* scales = step.scratch<float>(all_neurons);
    std::int64_t* sums = step.exact_sums(2 * std::ssize(step.matrices));

    std::vector<RowDotOp> dots;
    std::vector<NeuronScaleOp> scalings;
    std::vector<KeepNormOp> keepings;
    for (VariantStep::Piece& piece : step.pieces) {
      const std::int64_t count = neurons_of(piece);
      const bool has_groups = piece.neuron_group > 0;
      const std::int64_t group = has_groups ? piece.neuron_group : kNeuronsOfAThread;
      const std::int64_t groups = (count + group - 1) / group;
      std::int64_t* matrix_sums = sums + piece.matrix * 2 * exact_sum::kWords;
      const Neurons neurons{count, group, squares, scales};
      dots.push_back({count, piece.neuron_size, piece.update, piece.update.data, nullptr, squares});
      const int* before = step.matrices[piece.matrix].choice.before;
      scalings.push_back({groups, neurons, static_cast<double>(piece.neuron_size), beta2_,
                          step.piece_state(kVariance, piece), matrix_sums,
                          before != nullptr ? before + piece.first_row : nullptr,
                          piece.cols / piece.neuron_size, step.scale});
      keepings.push_back({groups, neurons, has_groups ? nullptr : matrix_sums, step.scale});
      piece.factors = {scales, piece.neuron_size};
      squares += count;
      scales += count;
    }
    step.run(dots);
    step.run(scalings);
    step.sum_over_ranks(sums);
    step.run(keepings);
  }

 private:
  static std::int64_t neurons_of(const VariantStep::Piece& piece) {
    return piece.rows * piece.cols / piece.neuron_size;
  }

  double beta2_;
};

}  // namespace muond
