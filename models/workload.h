#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/optim/routing.h"
#include "muond/v1/job.pb.h"

namespace muond {

// One micro-batch's way through the model: `forward` for each stage in order, and then in training
// `backward` for each in reverse. A call reads only its stage's weights.
class Pass {
 public:
  // Still on the device, and undefined where the model has no such thing.
  struct Figures {
    // Summed over the micro-batch's targets.
    at::Tensor loss;
    at::Tensor aux_loss;
    // [layers, heads], if they were asked for.
    at::Tensor largest_logits;
    // The host's time in making the batch.
    double data_ms = 0;
  };

  virtual ~Pass() = default;

  virtual void forward(int stage) = 0;
  // This micro-batch's part of the gradient of the step's mean loss, for each of the stage's
  // parameters; undefined for one that has none.
  [[nodiscard]] virtual std::vector<at::Tensor> backward(int stage) = 0;
  // After the last `forward`.
  [[nodiscard]] virtual Figures figures() const = 0;
};

// A model together with its data. Every result is a pure function of the job and the arguments,
// never of the rank. It holds no weights, so making one allocates nothing of the model's size.
class Workload {
 public:
  virtual ~Workload() = default;

  [[nodiscard]] virtual const std::vector<ParameterSpec>& parameters() const = 0;
  // The parameters that each stage reads. Default: one stage, with all of them.
  [[nodiscard]] virtual std::vector<std::vector<int>> stages() const;
  // Elements `first` to `first + count` of a parameter before training, as FP32 on the CPU.
  [[nodiscard]] virtual at::Tensor initial_values(int parameter, std::int64_t first,
                                                  std::int64_t count) const = 0;
  // Of the data, and of any weights that the run starts from.
  [[nodiscard]] virtual std::string data_digest() const = 0;

  // 0 for a workload that has no loss.
  [[nodiscard]] virtual std::int64_t targets_per_step() const = 0;
  // `index` counts micro-batches from the start of the run. Weights that do not require a gradient
  // get none. `weights` and the workload outlive the pass.
  [[nodiscard]] virtual std::unique_ptr<Pass> training_pass(std::int64_t index,
                                                            std::span<const at::Tensor> weights,
                                                            bool measure_logits) const = 0;

  [[nodiscard]] virtual std::int64_t validation_batches() const { return 0; }
  // What the sum of the validation passes' losses is divided by.
  [[nodiscard]] virtual std::int64_t validation_targets() const { return 1; }
  [[nodiscard]] virtual std::unique_ptr<Pass> validation_pass(
      std::int64_t index, std::span<const at::Tensor> weights) const;

  // By parameter, the row factors that bring each head's largest logit down to `threshold`.
  [[nodiscard]] virtual std::map<int, at::Tensor> qk_clip_factors(const at::Tensor& largest_logits,
                                                                  double threshold) const;
  // What looks like a mistake in the job, but may be meant.
  [[nodiscard]] virtual std::vector<std::string> doubts() const { return {}; }
  // What a training pass holds at its peak, beside weights and their gradients.
  [[nodiscard]] virtual std::int64_t activation_bytes() const { return 0; }
};

// Takes a resolved job, and throws kInvalid with the key at fault first.
[[nodiscard]] std::unique_ptr<Workload> make_workload(const v1::Job& job);

[[nodiscard]] std::unique_ptr<Workload> make_language_workload(const v1::Job& job);
[[nodiscard]] std::unique_ptr<Workload> make_exported_workload(const v1::Job& job);
[[nodiscard]] std::unique_ptr<Workload> make_replay_workload(const v1::Job& job);

// Makes the random numbers that follow, on `device`, a function of the three arguments alone.
void seed_dropout(at::Device device, std::int64_t seed, std::int64_t micro_batch,
                  std::int64_t stage);

}  // namespace muond
