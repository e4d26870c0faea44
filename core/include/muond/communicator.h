#pragma once

#include <ATen/core/Tensor.h>

#include <span>

namespace muond {

// A contiguous tensor on the communicator's device, and the rank at the other end.
struct Transfer {
  int peer;
  at::Tensor data;
};

// One thread makes all calls. A call that fails or passes its deadline throws, after which
// the only valid action is destruction.
//
// There is no floating-point reduction on purpose: a library's has no fixed order.
class Communicator {
 public:
  virtual ~Communicator() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int world_size() const = 0;

  // The kth send from rank a to rank b fills b's kth receive from a, which has the same size in
  // bytes. Any size will do, zero included. Only the ranks named take part. On a GPU the transfers
  // are ordered with the current stream, and the call may return before they finish.
  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) {
    begin_exchange(sends, receives);
    finish_exchanges();
  }

  // The same in two halves, between which other work may go on. The tensors must stay alive and
  // untouched until `finish_exchanges`.
  virtual void begin_exchange(std::span<const Transfer> sends,
                              std::span<const Transfer> receives) = 0;
  virtual void finish_exchanges() = 0;

  // Collective. Returns on the CPU the element-wise sum over all ranks of an int64 tensor, which is
  // on the CPU or on the communicator's device. Waits for the device's earlier work.
  [[nodiscard]] virtual at::Tensor sum(const at::Tensor& values) = 0;

  // Collective. Replaces a contiguous int64 tensor on the communicator's device by that sum. On a
  // GPU it is ordered with the current stream, and need not make the host wait.
  virtual void sum_in_place(const at::Tensor& values) { values.copy_(sum(values)); }

  // An exchange that can be finished while others go on. `finish_exchanges` finishes it too. A
  // communicator that keeps these defaults gives the same results, with less overlap.
  [[nodiscard]] virtual std::int64_t begin_numbered_exchange(std::span<const Transfer> sends,
                                                             std::span<const Transfer> receives) {
    begin_exchange(sends, receives);
    return 0;
  }
  virtual void finish_exchange(std::int64_t /*number*/) { finish_exchanges(); }
};

}  // namespace muond
