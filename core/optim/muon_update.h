#pragma once

#include <vector>

#include "core/optim/ns_method.h"
#include "core/optim/step_probe.h"

namespace muond {

// The Muon route's part of a step. It works in waves that reuse one bounded buffer: owners update
// their momentum, rows travel to each matrix's one orthogonalizing rank and back, and owners apply
// them. Where that rank owns the rows, they are written straight into its batch and nothing moves.
class MuonUpdate {
 public:
  MuonUpdate(const StepContext& context, NsHardware hardware);

  // Collective. Updates the parameters marked `active`, whose update counts are already raised.
  // Returns by matrix, as int64 on the device, 1 where this rank found a direction that is not zero
  // but smaller than the normaliser's epsilon. `probe` may be null.
  [[nodiscard]] at::Tensor run(const std::vector<bool>& active, double lr, double clip,
                               StepProbe* probe);

  // The host's time in the last run's iterations.
  [[nodiscard]] double newton_schulz_ms() const { return newton_schulz_ms_; }

 private:
  struct OwnBatch {
    int index;
    NsMethod method;
    at::Tensor matrices;
    at::Tensor norms;  // A part of `norms_`.
  };

  // Rows that travel: `transfer.peer` is the other end.
  struct Trip {
    int tensor;
    Transfer transfer;
  };

  struct Wave {
    std::vector<int> matrices;  // Of all ranks, sorted.
    std::vector<OwnBatch> batches;
    std::vector<MuonPiece> pieces;
    std::vector<Trip> outgoing;
    std::vector<Trip> incoming;
  };

  void update_momentum(std::span<const MuonPiece> pieces, double clip) const;
  void orthogonalize_wave(const Wave& wave, const std::vector<bool>& active, StepProbe* probe);
  void apply(std::span<const int> matrices, std::span<const MuonPiece> pieces, double lr) const;

  StepContext context_;
  std::vector<Wave> waves_;
  // Each direction's norm, in batch order, and each matrix's place in that order.
  at::Tensor norms_;
  at::Tensor place_in_norms_;
  double newton_schulz_ms_ = 0;
};

}  // namespace muond
