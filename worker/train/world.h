#pragma once

#include <c10/core/DeviceGuard.h>

#include <memory>

#include "core/comm/communicator.h"
#include "muond/v1/plan.pb.h"
#include "muond/v1/worker_link.pb.h"

namespace muond {

// A rank's device, and its links to the other ranks. Make one per process, before any tensor work.
class World {
 public:
  // Collective. A single rank needs neither MPI nor NCCL.
  World(const v1::Attempt& attempt, int rank);

  [[nodiscard]] at::Device device() const { return device_; }
  // For tensors on the CPU.
  [[nodiscard]] Communicator& host() const { return *host_; }
  // Collective on its first call. For tensors on `device`.
  [[nodiscard]] Communicator& on_device();

  // The most that PyTorch's allocator has held on the GPU; nothing on the CPU.
  [[nodiscard]] std::optional<std::int64_t> peak_gpu_bytes() const;

 private:
  std::chrono::duration<double> timeout_;
  at::Device device_;
  c10::DeviceGuard guard_;
  std::unique_ptr<Communicator> host_;
  std::unique_ptr<Communicator> gpus_;
};

[[nodiscard]] v1::Placement placement_of(const v1::Attempt& attempt);

// The attempt of a job that has one rank and no daemon.
[[nodiscard]] v1::Attempt attempt_alone(const v1::Job& job);

}  // namespace muond
