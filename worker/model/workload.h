#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "muond/v1/job.pb.h"
#include "worker/optim/routing.h"

namespace muond {

struct LaneResult {
  // By parameter, in FP32; undefined where the lane has none. The lanes' sum is the gradient of the
  // step's mean loss.
  std::vector<at::Tensor> gradients;
  // Each micro-batch's loss, summed over its targets: FP32 scalars, still on the device.
  std::vector<at::Tensor> losses;
};

// A model together with its data. Every result is a pure function of the job and the arguments,
// never of the rank. It holds no weights, so making one allocates nothing of the model's size.
class Workload {
 public:
  virtual ~Workload() = default;

  [[nodiscard]] virtual const std::vector<ParameterSpec>& parameters() const = 0;
  // Elements `first` to `first + count` of a parameter before training, as FP32 on the CPU.
  [[nodiscard]] virtual at::Tensor initial_values(int parameter, std::int64_t first,
                                                  std::int64_t count) const = 0;
  [[nodiscard]] virtual std::string data_digest() const = 0;

  [[nodiscard]] virtual int lanes() const = 0;
  // 0 for a workload that has no loss.
  [[nodiscard]] virtual std::int64_t targets_per_step() const = 0;
  // Weights that do not require a gradient get none.
  [[nodiscard]] virtual LaneResult run_lane(std::int64_t step, int lane,
                                            std::span<const at::Tensor> weights) const = 0;

  [[nodiscard]] virtual std::int64_t validation_batches() const = 0;
  [[nodiscard]] virtual std::int64_t validation_targets() const = 0;
  // Summed over the batch's targets.
  [[nodiscard]] virtual double validation_loss(std::int64_t batch,
                                               std::span<const at::Tensor> weights) const = 0;
};

// Both take a resolved job, and throw kInvalid with the key at fault first.
[[nodiscard]] std::unique_ptr<Workload> make_language_workload(const v1::Job& job);
[[nodiscard]] std::unique_ptr<Workload> make_replay_workload(const v1::Job& job);

[[nodiscard]] inline std::unique_ptr<Workload> make_workload(const v1::Job& job) {
  return job.model().type() == "replay" ? make_replay_workload(job) : make_language_workload(job);
}

}  // namespace muond
