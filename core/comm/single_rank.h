#pragma once

#include "muond/communicator.h"

namespace muond {

// The world of a process that trains alone, on any device.
class SingleRank final : public Communicator {
 public:
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int world_size() const override { return 1; }

  std::int64_t begin_exchange(std::span<const Transfer> sends,
                              std::span<const Transfer> receives) override {
    const auto bytes = [](const Transfer& transfer) {
      return transfer.data.view(-1).view(at::kByte);
    };
    for (std::size_t i = 0; i < sends.size(); ++i) bytes(receives[i]).copy_(bytes(sends[i]));
    return 0;
  }
  void finish_exchange(std::int64_t /*number*/) override {}

  [[nodiscard]] at::Tensor sum(const at::Tensor& values) override {
    return values.to(at::kCPU, at::kLong, /*non_blocking=*/false, /*copy=*/true);
  }
  void sum_in_place(const at::Tensor& /*values*/) override {}
};

}  // namespace muond
