#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <typeinfo>
#include <utility>
#include <vector>

#include "core/ops/line_ops.h"

// The seam for variants of Muon. A variant is one header in this folder, listed in variants.h. It
// holds both its device ops and the host code that launches them, so it includes nothing of ATen,
// which nvcc would take minutes over.
namespace muond {

// One kind of FP32 state. Allocating, saving, loading, forking and hashing all go by these.
struct StateKind {
  // The numbers of a matrix are on every rank. The others lie with their rows. Those for each line
  // along a matrix's longer side are dealt to its rows, `lines_per_row` to each.
  enum class Per : std::uint8_t { kElement, kNeuron, kLongerSide, kMatrix };

  // In checkpoints, and in messages.
  std::string_view name;
  std::string_view title;
  Per per = Per::kElement;
  float start = 0;
};

[[nodiscard]] inline std::int64_t lines_per_row(std::int64_t rows, std::int64_t cols) {
  return (cols + rows - 1) / rows;
}

// Some matrices that go through one step together, as one rank sees them. All pointers are to the
// device, and no call waits for it.
class VariantStep {
 public:
  // A matrix, on whichever ranks it lies. A variant may set the pointers.
  struct Matrix {
    std::int64_t rows;
    std::int64_t cols;
    // Whether it has several pieces that do not all lie where it is orthogonalized, and whether
    // any lies on this rank.
    bool is_split;
    bool is_here;
    // The update's factor, and the weights': 1 - lr * weight_decay.
    double step_size;
    float retained;
    // Factors on those two.
    const double* step_factor = nullptr;
    const double* retained_factor = nullptr;
    // Where a variant `chooses` lines. Every rank that has a part in the matrix needs it.
    bool needs_choice = false;
    LineChoice choice;
  };

  // This rank's rows of one matrix.
  struct Piece {
    // The place of its matrix in `matrices`, and of its rows in that.
    std::int64_t matrix;
    std::int64_t first_row;
    std::int64_t rows;
    std::int64_t cols;
    // See FullRoute.
    std::int64_t neuron_size;
    std::int64_t neuron_group;
    // The gradient is not yet multiplied by `scale->factor`.
    Elements gradient;
    Elements momentum;
    Elements master;
    // The result of Newton-Schulz, once there is one, with zeros in the lines that were not chosen.
    // A variant may replace it, or give it factors.
    Elements update;
    Factors factors;
  };

  virtual ~VariantStep() = default;

  [[nodiscard]] virtual float* piece_state(const StateKind& kind, const Piece& piece) const = 0;
  // The numbers that each row has there.
  [[nodiscard]] virtual std::int64_t state_width(const StateKind& kind,
                                                 const Piece& piece) const = 0;
  [[nodiscard]] virtual float* matrix_state(const StateKind& kind, std::int64_t matrix) const = 0;

  // Memory that lasts until the matrices' updates are applied.
  template <typename T>
  [[nodiscard]] T* scratch(std::int64_t count) {
    return static_cast<T*>(allocate(count, c10::CppTypeToScalarType<T>::value));
  }
  // The same for `count` integers, which start at zero; and for so many exact sums.
  [[nodiscard]] virtual std::int64_t* zeros(std::int64_t count) = 0;
  [[nodiscard]] std::int64_t* exact_sums(std::int64_t count) {
    return zeros(count * exact_sum::kWords);
  }
  // Collective. Adds up a result of those two over all ranks.
  virtual void sum_over_ranks(const std::int64_t* sums) = 0;

  // By matrix, `count_of(matrix)` integers that start at zero. `add` fills them, and they are then
  // summed over the ranks, of which only the split matrices' travel. Collective.
  template <typename Count, typename Add>
  std::vector<std::int64_t*> sums_by_matrix(const Count& count_of, const Add& add) {
    std::array<std::int64_t, 2> sizes{};
    for (const Matrix& matrix : matrices) sizes.at(matrix.is_split ? 1 : 0) += count_of(matrix);
    std::array next{zeros(sizes[0]), zeros(sizes[1])};
    const std::int64_t* travelling = next[1];
    std::vector<std::int64_t*> sums;
    for (const Matrix& matrix : matrices) {
      std::int64_t*& start = next.at(matrix.is_split ? 1 : 0);
      sums.push_back(std::exchange(start, start + count_of(matrix)));
    }
    add(sums);
    if (sizes[1] > 0) sum_over_ranks(travelling);
    return sums;
  }

  // An op writes 1 here to fail the step, for the variant's `refusal`.
  [[nodiscard]] virtual std::int64_t* refusal_of(std::int64_t matrix) const = 0;

  // Runs independent ops in one launch.
  template <typename Op>
  void run(const std::vector<Op>& ops) const {
    run_ops(typeid(Op), ops.data(), ops.size());
  }

  const GradientScale* scale = nullptr;
  std::vector<Piece> pieces;
  std::vector<Matrix> matrices;

 private:
  [[nodiscard]] virtual void* allocate(std::int64_t count, c10::ScalarType type) = 0;
  virtual void run_ops(const std::type_info& type, const void* ops, std::size_t count) const = 0;
};

// Beside these, a variant has `Ops`, a std::tuple of its device ops, and a static
// `from(MuonSettings)`, which gives nothing if the settings leave it off.
class Variant {
 public:
  virtual ~Variant() = default;

  // What it keeps for each parameter on the Muon route.
  [[nodiscard]] virtual std::vector<StateKind> state() const { return {}; }

  // If only some lines of such a matrix go to Newton-Schulz. `before_newton_schulz` then chooses
  // them, and their momentum decays as they leave, while that of the others stays.
  [[nodiscard]] virtual std::optional<Lines> chooses(std::int64_t /*rows*/,
                                                     std::int64_t /*cols*/) const {
    return std::nullopt;
  }
  // What is wrong with a matrix that it has refused, after the parameter's name.
  [[nodiscard]] virtual std::string_view refusal() const { return {}; }

  // Both are collective. The first follows the update of the momentum.
  virtual void before_newton_schulz(VariantStep& /*step*/) const {}
  virtual void after_newton_schulz(VariantStep& /*step*/) const {}

  // For the statistics: the step factor that follows from a matrix's number of this kind.
  [[nodiscard]] virtual std::optional<double> damping(std::string_view /*kind*/,
                                                      float /*number*/) const {
    return std::nullopt;
  }
};

}  // namespace muond
