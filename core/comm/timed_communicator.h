#pragma once

#include <utility>

#include "core/comm/communicator.h"
#include "core/kernels/device_timer.h"

namespace muond {

// Times another communicator's calls. On a GPU that is the time for which they hold up the stream.
class TimedCommunicator final : public Communicator {
 public:
  TimedCommunicator(Communicator& inner, at::Device device)
      : inner_(inner), timer_(device, "communication") {}

  [[nodiscard]] DeviceTimer& timer() { return timer_; }

  [[nodiscard]] int rank() const override { return inner_.rank(); }
  [[nodiscard]] int world_size() const override { return inner_.world_size(); }

  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) override {
    timer_.time([&] { inner_.exchange(sends, receives); });
  }
  std::int64_t begin_exchange(std::span<const Transfer> sends,
                              std::span<const Transfer> receives) override {
    std::int64_t number = 0;
    timer_.time([&] { number = inner_.begin_exchange(sends, receives); });
    return number;
  }
  void finish_exchange(std::int64_t number) override {
    timer_.time([&] { inner_.finish_exchange(number); });
  }
  at::Tensor sum(const at::Tensor& values) override {
    at::Tensor total;
    timer_.time([&] { total = inner_.sum(values); });
    return total;
  }
  void sum_in_place(const at::Tensor& values) override {
    timer_.time([&] { inner_.sum_in_place(values); });
  }

 private:
  Communicator& inner_;
  DeviceTimer timer_;
};

}  // namespace muond
