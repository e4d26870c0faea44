#pragma once

#include <stdexcept>
#include <vector>

#include "muond/communicator.h"

namespace muond {

// Evenly spaced ranks of a world, this one among them, numbered from 0. The world outlives it.
class SomeRanks final : public Communicator {
 public:
  SomeRanks(Communicator& world, int first, int stride, int count)
      : world_(world), first_(first), stride_(stride), count_(count) {}

  [[nodiscard]] int rank() const override { return (world_.rank() - first_) / stride_; }
  [[nodiscard]] int world_size() const override { return count_; }

  [[nodiscard]] std::int64_t begin_exchange(std::span<const Transfer> sends,
                                            std::span<const Transfer> receives) override {
    return world_.begin_exchange(in_world(sends), in_world(receives));
  }
  void finish_exchange(std::int64_t number) override { world_.finish_exchange(number); }
  [[nodiscard]] at::Tensor sum(const at::Tensor& /*values*/) override {
    throw std::logic_error("a sum takes all ranks of a world");
  }

 private:
  [[nodiscard]] std::vector<Transfer> in_world(std::span<const Transfer> transfers) const {
    std::vector<Transfer> all(transfers.begin(), transfers.end());
    for (Transfer& transfer : all) transfer.peer = first_ + transfer.peer * stride_;
    return all;
  }

  Communicator& world_;
  int first_;
  int stride_;
  int count_;
};

}  // namespace muond
