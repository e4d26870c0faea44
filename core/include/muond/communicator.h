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

  // Starts transfers that go on beside other work, and returns a number for `finish_exchange`. The
  // kth send from rank a to rank b fills b's kth receive from a, which has the same size in bytes.
  // Any size will do, zero included. Only the ranks named take part. The tensors must stay alive
  // and untouched until the exchange has finished.
  [[nodiscard]] virtual std::int64_t begin_exchange(std::span<const Transfer> sends,
                                                    std::span<const Transfer> receives) = 0;
  // Finishes that exchange, and may finish others too. On a GPU the transfers are ordered with the
  // current stream, and the call may return before they end.
  virtual void finish_exchange(std::int64_t number) = 0;

  // Both halves, with no work between them.
  virtual void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) {
    finish_exchange(begin_exchange(sends, receives));
  }

  // Collective. Returns on the CPU the element-wise sum over all ranks of an int64 tensor, which is
  // on the CPU or on the communicator's device. Waits for the device's earlier work.
  [[nodiscard]] virtual at::Tensor sum(const at::Tensor& values) = 0;

  // Collective. Replaces a contiguous int64 tensor on the communicator's device by that sum. On a
  // GPU it is ordered with the current stream, and need not make the host wait.
  virtual void sum_in_place(const at::Tensor& values) { values.copy_(sum(values)); }
};

}  // namespace muond
