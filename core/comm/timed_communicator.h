#pragma once

#include <utility>

#include "core/base/stopwatch.h"
#include "core/comm/communicator.h"

namespace muond {

// Adds up the host's time in another communicator's calls.
class TimedCommunicator final : public Communicator {
 public:
  explicit TimedCommunicator(Communicator& inner) : inner_(inner) {}

  [[nodiscard]] double milliseconds() const { return milliseconds_; }

  [[nodiscard]] int rank() const override { return inner_.rank(); }
  [[nodiscard]] int world_size() const override { return inner_.world_size(); }

  void begin_exchange(std::span<const Transfer> sends,
                      std::span<const Transfer> receives) override {
    timed([&] { inner_.begin_exchange(sends, receives); });
  }
  void finish_exchanges() override {
    timed([&] { inner_.finish_exchanges(); });
  }
  at::Tensor sum(const at::Tensor& values) override {
    at::Tensor total;
    timed([&] { total = inner_.sum(values); });
    return total;
  }

 private:
  template <typename Call>
  void timed(Call call) {
    const Stopwatch waiting;
    call();
    milliseconds_ += waiting.milliseconds();
  }

  Communicator& inner_;
  double milliseconds_ = 0;
};

}  // namespace muond
