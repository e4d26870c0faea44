#pragma once

#include <functional>
#include <vector>

#include "core/comm/exchange.h"
#include "core/optim/chosen_lines.h"
#include "core/optim/ns_method.h"
#include "core/optim/step_probe.h"

namespace muond {

// The Muon route's part of a step. It works in waves that reuse one bounded buffer: owners update
// their momentum, rows travel to each matrix's one orthogonalizing rank and back, and owners apply
// them. Where that rank owns the rows, they are written straight into its batch and nothing moves.
class MuonUpdate {
 public:
  // `context` outlives it. With `overlaps`, the waves are smaller and three are under way: one's
  // rows arrive and another's return while the one between them is orthogonalized. `mirrors` is
  // NsMethod's.
  MuonUpdate(const StepContext& context, NsHardware hardware, bool overlaps, bool mirrors);

  struct Cost {
    // The buffer, which lasts, and the workspace of the rank's largest batch.
    std::int64_t buffer_bytes = 0;
    std::int64_t workspace_bytes = 0;
    std::int64_t matrices = 0;
    double flops = 0;
  };
  // By rank, for a step, whose transfers it adds to `traffic`.
  [[nodiscard]] static std::vector<Cost> costs(const OptimizerSettings& settings,
                                               NsHardware hardware, const ShardPlan& plan,
                                               bool overlaps, Traffic& traffic);

  // Gets pieces of all ranks once this rank has updated its own among them.
  using Applied = std::function<void(std::span<const int>)>;

  // Collective, and it does not wait for the device. Updates the parameters marked `active`, whose
  // update counts are already raised. Returns by matrix, as int64 on the device, 1 where this rank
  // found a direction that is not zero but smaller than the normaliser's epsilon. If there is a
  // `refusal`, as many follow, with 1 for a refused matrix. `probe` may be null.
  [[nodiscard]] at::Tensor run(const std::vector<bool>& active, double lr,
                               const GradientScale* scale, StepProbe* probe,
                               const Applied& applied);

  // The variants' words for a refused matrix.
  [[nodiscard]] std::string refusal() const;

  // Ends a run, once the host has waited for the device.
  void finish();

 private:
  struct OwnBatch {
    int index;
    NsMethod method;
    at::Tensor matrices;
    at::Tensor norms;  // A part of `norms_`.
  };

  // Rows that travel: `transfer.peer` is the other end.
  struct RowTransfer {
    int piece;
    Transfer transfer;
  };

  struct Wave {
    std::vector<int> matrices;  // Of all ranks, sorted.
    std::vector<OwnBatch> batches;
    std::vector<MuonPiece> pieces;
    std::vector<RowTransfer> outgoing;
    std::vector<RowTransfer> incoming;
    std::vector<int> all_pieces;  // Of all ranks.
  };

  // A wave in one step, without what has no gradient.
  struct ActiveWave {
    const Wave* wave;
    std::vector<int> matrices;
    std::vector<MuonPiece> pieces;
    Exchange exchange;
    std::unique_ptr<WaveVariants> variants;
    std::optional<ChosenLines> chosen;
  };

  void take_directions(ActiveWave& current) const;
  void send_rows(ActiveWave& current, const std::vector<bool>& active, bool returns) const;
  void orthogonalize_wave(const Wave& wave, const std::vector<bool>& active, StepProbe* probe);
  void orthogonalize_batch(const OwnBatch& batch) const;
  void apply(ActiveWave& current) const;

  const StepContext& context_;
  Variants variants_;
  bool chooses_lines_;
  bool overlaps_;
  std::vector<Wave> waves_;
  // Each direction's norm, in batch order, and each matrix's place in that order.
  at::Tensor norms_;
  at::Tensor place_in_norms_;
  // Between `run` and `finish`.
  std::optional<MatrixState> matrix_state_;
};

}  // namespace muond
