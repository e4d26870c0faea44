#include "core/optim/weight_average.h"

namespace muond {

void WeightAverage::start_at_masters() const {
  for (PieceState& piece : context_.state.pieces) {
    if (piece[kAverage].defined()) piece[kAverage].copy_(piece[kMaster]);
  }
}

void WeightAverage::update(const GradientScale* scale) const {
  std::vector<BlendOp> ops;
  for (PieceState& piece : context_.state.pieces) {
    if (!piece[kAverage].defined()) continue;
    ops.push_back({piece[kAverage].numel(), piece[kAverage].data_ptr<float>(),
                   piece[kMaster].const_data_ptr<float>(), static_cast<float>(decay_),
                   static_cast<float>(1 - decay_), scale});
  }
  context_.kernels.run(ops);
}

void WeightAverage::swap_with_masters() const {
  for (PieceState& piece : context_.state.pieces) {
    if (!piece[kAverage].defined()) continue;
    const at::Tensor master = piece[kMaster].clone();
    piece[kMaster].copy_(piece[kAverage]);
    piece[kAverage].copy_(master);
  }
}

}  // namespace muond
