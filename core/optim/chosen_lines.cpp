#include "core/optim/chosen_lines.h"

namespace muond {

Lines ChosenLines::lines_of(const Matrix& matrix) const {
  return lines_chosen_by(variants_, matrix.rows, matrix.cols).value_or(Lines());
}

ChosenLinesOp ChosenLines::op_of(std::size_t place, bool goes_back) const {
  const ShardPlan& plan = context_.plan;
  const MuonPiece& buffers = own_pieces_[place];
  const Piece& piece = plan.pieces[buffers.index];
  const VariantStep::Piece& seen = wave_.pieces[place];
  return {.count = plan.orthogonalized_elements(piece),
          .lines = lines_of(plan.matrices[piece.matrix]),
          .choice = wave_.matrices[seen.matrix].choice,
          .first_row = seen.first_row,
          .rows = seen.rows,
          .cols = seen.cols,
          .piece = goes_back ? seen.update : seen.momentum,
          .chosen = elements_of(goes_back ? buffers.update : buffers.direction),
          .is_whole_matrix = plan.orthogonalizer(piece) == piece.rank,
          .goes_back = goes_back,
          .scale = wave_.scale};
}

void ChosenLines::take(std::span<const float> momenta) const {
  std::vector<ChosenLinesOp> ops;
  for (const float momentum : momenta)
    ops.emplace_back(op_of(ops.size(), /*goes_back=*/false)).keep = momentum;
  context_.kernels.run(ops);
}

void ChosenLines::put_back() const {
  std::vector<ChosenLinesOp> ops;
  for (VariantStep::Piece& piece : wave_.pieces) {
    piece.update = wave_.zero_elements(piece.rows * piece.cols, piece.update.type);
    ops.push_back(op_of(ops.size(), /*goes_back=*/true));
  }
  context_.kernels.run(ops);
}

at::Tensor ChosenLines::part_of(const at::Tensor& buffer, const Piece& piece,
                                bool is_whole_matrix) {
  const Matrix& matrix = context_.plan.matrices[piece.matrix];
  const VariantStep::Matrix& seen = wave_.matrix_at(piece.matrix);
  const Lines lines = lines_of(matrix);
  std::int64_t first = piece.first_row - matrix.first_row;
  std::int64_t end = first + piece.rows;
  if (lines.are_rows && piece.rows == matrix.rows) {
    end = lines.chosen;
  } else if (lines.are_rows) {
    const at::Tensor& on_device = wave_.scratch_with(seen.choice.before);
    if (!on_host_.defined()) on_host_ = on_device.to(at::Device(at::kCPU));
    const int* before =
        on_host_.const_data_ptr<int>() + (seen.choice.before - on_device.const_data_ptr<int>());
    first = before[first];
    end = before[end];
  }
  const std::int64_t width = lines.are_rows ? matrix.cols : lines.chosen;
  return buffer.narrow(0, is_whole_matrix ? first * width : 0, (end - first) * width);
}

}  // namespace muond
