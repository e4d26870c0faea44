#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <typeinfo>
#include <vector>

#include "core/ops/element_ops.h"

// The seam for variants of Muon. A variant is one header in this folder, listed in variants.h. It
// holds both its device ops and the host code that launches them, so it includes nothing of ATen,
// which nvcc would take minutes over.
namespace muond {

// One kind of FP32 state. Allocating, saving, loading, forking and hashing all go by these.
struct StateKind {
  // The numbers of a matrix are on every rank. The others lie with their rows.
  enum class Per : std::uint8_t { kElement, kNeuron, kMatrix };

  // In checkpoints, and in messages.
  std::string_view name;
  std::string_view title;
  Per per = Per::kElement;
  float start = 0;
};

// Some matrices that go through one step together, as one rank sees them. All pointers are to the
// device, and no call waits for it.
class VariantStep {
 public:
  // This rank's rows of one matrix.
  struct Piece {
    // The place of its matrix in `step_factors`.
    std::int64_t matrix;
    std::int64_t rows;
    std::int64_t cols;
    // See FullRoute.
    std::int64_t neuron_size;
    std::int64_t neuron_group;
    // The gradient is not yet multiplied by `scale->factor`.
    Elements gradient;
    Elements momentum;
    // The result of Newton-Schulz, once there is one.
    Elements update;
    // A variant may set this to a factor on each neuron's update.
    const float* neuron_factors = nullptr;
  };

  virtual ~VariantStep() = default;

  [[nodiscard]] virtual float* piece_state(const StateKind& kind, const Piece& piece) const = 0;
  [[nodiscard]] virtual float* matrix_state(const StateKind& kind, std::int64_t matrix) const = 0;

  // Memory that lasts until the matrices' updates are applied.
  template <typename T>
  [[nodiscard]] T* scratch(std::int64_t count) {
    return static_cast<T*>(allocate(count, c10::CppTypeToScalarType<T>::value));
  }
  // The same for `count` exact sums, which start at zero.
  [[nodiscard]] virtual std::int64_t* exact_sums(std::int64_t count) = 0;
  // Collective. Adds up a result of `exact_sums` over all ranks.
  virtual void sum_over_ranks(const std::int64_t* sums) = 0;

  // Runs independent ops in one launch.
  template <typename Op>
  void run(const std::vector<Op>& ops) const {
    run_ops(typeid(Op), ops.data(), ops.size());
  }

  const GradientScale* scale = nullptr;
  std::vector<Piece> pieces;
  // One for each matrix, on whichever ranks it lies. A variant may set it to a factor on the rate.
  std::vector<const double*> step_factors;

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
  [[nodiscard]] virtual std::vector<StateKind> state() const = 0;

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
