#pragma once

#include "core/optim/wave_variants.h"

namespace muond {

// Takes the lines that a variant has chosen in one wave out of the momentum, and puts their update
// back in its place.
class ChosenLines {
 public:
  // `wave` has the choice, and the same pieces as `own_pieces`. All three outlive this.
  ChosenLines(const StepContext& context, const Variants& variants, WaveVariants& wave,
              std::span<const MuonPiece> own_pieces)
      : context_(context), variants_(variants), wave_(wave), own_pieces_(own_pieces) {}

  // `momenta` has each piece's decay.
  void take(std::span<const float> momenta) const;
  void put_back() const;

  // The part of `buffer` that a piece's chosen lines fill. With `is_whole_matrix`, that has room
  // for all of the matrix's. For rows of a split matrix, the first call waits for the device.
  [[nodiscard]] at::Tensor part_of(const at::Tensor& buffer, const Piece& piece,
                                   bool is_whole_matrix);

 private:
  [[nodiscard]] Lines lines_of(const Matrix& matrix) const;
  [[nodiscard]] ChosenLinesOp op_of(std::size_t place, bool goes_back) const;

  const StepContext& context_;
  const Variants& variants_;
  WaveVariants& wave_;
  std::span<const MuonPiece> own_pieces_;
  // The host's copy of the scratch tensor that has the wave's choices.
  at::Tensor on_host_;
};

}  // namespace muond
