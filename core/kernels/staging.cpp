#include "core/kernels/staging.h"

#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <bit>

namespace muond {
namespace {

// PyTorch rounds each pinned allocation up to a power of two, and keeps it for reuse. So tensors
// share blocks of such sizes, and later saves find the same blocks again.
class PinnedBlocks {
 public:
  // `elements` is the sum of all that will be taken.
  explicit PinnedBlocks(std::int64_t elements) : left_(elements) {}

  [[nodiscard]] at::Tensor take(std::int64_t count) {
    constexpr std::int64_t kBlockElements = 1 << 26;
    auto room = std::ranges::find_if(
        rooms_, [&](const at::Tensor& unused) { return unused.numel() >= count; });
    if (room == rooms_.end()) {
      const auto size =
          std::bit_ceil<std::uint64_t>(std::max(count, std::min(left_, kBlockElements)));
      room = rooms_.insert(room, at::empty({static_cast<std::int64_t>(size)},
                                           at::dtype(at::kFloat).pinned_memory(true)));
    }
    left_ -= count;
    return std::exchange(*room, room->slice(0, count)).slice(0, 0, count);
  }

 private:
  std::int64_t left_;
  // The unused end of each block.
  std::vector<at::Tensor> rooms_;
};

}  // namespace

std::vector<at::Tensor> fetch_copies(at::Device device, std::span<const at::Tensor> tensors) {
  std::int64_t elements = 0;
  for (const at::Tensor& tensor : tensors) elements += tensor.is_cpu() ? 0 : tensor.numel();
  PinnedBlocks blocks(elements);
  std::vector<at::Tensor> copies;
  for (const at::Tensor& tensor : tensors) {
    copies.push_back(tensor.is_cpu() ? tensor.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true)
                                     : blocks.take(tensor.numel())
                                           .view(tensor.sizes())
                                           .copy_(tensor.to(at::kFloat), /*non_blocking=*/true));
  }
  wait_for(device);
  return copies;
}

void wait_for(at::Device device) {
  if (!device.is_cpu()) c10::impl::VirtualGuardImpl(device.type()).getStream(device).synchronize();
}

}  // namespace muond
