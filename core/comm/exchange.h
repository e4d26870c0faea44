#pragma once

#include <optional>
#include <vector>

#include "muond/communicator.h"

namespace muond {

// Transfers that go on beside other work. It keeps their tensors alive until they have finished.
// All ranks begin their exchanges in one order, and each may finish them in any.
class Exchange {
 public:
  void send(int peer, at::Tensor data) { sends_.push_back({peer, std::move(data)}); }
  void receive(int peer, at::Tensor data) { receives_.push_back({peer, std::move(data)}); }

  void begin(Communicator& comm) {
    if (!sends_.empty() || !receives_.empty()) number_ = comm.begin_exchange(sends_, receives_);
  }
  // It may then be filled and begun again.
  void finish(Communicator& comm) {
    if (number_) comm.finish_exchange(*number_);
    *this = {};
  }

 private:
  std::vector<Transfer> sends_;
  std::vector<Transfer> receives_;
  std::optional<std::int64_t> number_;
};

}  // namespace muond
