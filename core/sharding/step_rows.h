#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

// What a step reads and writes, by the plan's piece index. TeamRows gives
// them in a job, and TrainerRows in another trainer.
namespace muond {

class GradientRows {
 public:
  virtual ~GradientRows() = default;

  // The gradient of one of this rank's trainable pieces: flat and FP32.
  [[nodiscard]] virtual const at::Tensor& gradient(int piece) const = 0;
  // By tensor: 1 if this rank has been given a gradient since `reset`.
  [[nodiscard]] virtual const std::vector<std::int64_t>& present() const = 0;
  // Ends a step's use of them.
  virtual void reset() = 0;
};

class WeightRows {
 public:
  virtual ~WeightRows() = default;

  // Where the owner of a piece writes its new weights, flat.
  [[nodiscard]] virtual const at::Tensor& rows(int piece) const = 0;
  // Collective. May start to send these pieces, whose rows will not change before `publish`.
  virtual void publish_early(std::span<const int> /*pieces*/) {}
  // Collective. Sends the rows of the tensors marked in `changed`, which is the same on all ranks.
  virtual void publish(const std::vector<bool>& changed) = 0;
};

}  // namespace muond
