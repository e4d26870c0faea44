#include "models/qk_clip.h"

#include <ATen/ops/zeros.h>

#include <cmath>

namespace muond {

// Each rank fills its own row of zeros, so an integer sum of the bits hands all rows to all.
at::Tensor largest_logits(std::span<const PassResult> passes, at::IntArrayRef shape,
                          at::Device device, Communicator& comm) {
  std::vector<std::int64_t> sizes{comm.world_size()};
  sizes.insert(sizes.end(), shape.begin(), shape.end());
  const at::Tensor by_rank = at::zeros(sizes, at::device(device).dtype(at::kDouble));
  const at::Tensor of_this_rank = by_rank[comm.rank()].fill_(-INFINITY);
  for (const PassResult& pass : passes) of_this_rank.clamp_min_(pass.notes.at(kLargestLogits));
  comm.sum_in_place(by_rank.view(at::kLong));
  return by_rank.amax(0).to(at::kFloat);
}

}  // namespace muond
