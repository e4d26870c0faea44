#pragma once

#include <ATen/core/Tensor.h>

#include "muond/v1/job.pb.h"
#include "worker/data/corpus.h"

namespace muond {

// Two int64 [sequences, length] tensors on the CPU.
struct TokenBatch {
  at::Tensor inputs;
  at::Tensor targets;
};

inline constexpr std::int64_t kNoTarget = -100;

// A job's text, cut into sequences that do not overlap. Every batch is a pure function of the job.
class TextDataset {
 public:
  // Throws kInvalid if the data cannot fill a batch.
  explicit TextDataset(const v1::Job& job);

  // `index` counts micro-batches from the start of the run.
  [[nodiscard]] TokenBatch training_batch(std::int64_t index) const;

  // The validation batches predict each validation token but the first exactly once.
  [[nodiscard]] std::int64_t validation_targets() const;
  [[nodiscard]] std::int64_t validation_batches() const;
  [[nodiscard]] TokenBatch validation_batch(std::int64_t index) const;

  [[nodiscard]] std::string digest() const;

 private:
  [[nodiscard]] std::int64_t training_samples() const { return (training_tokens_ - 1) / length_; }

  Corpus train_;
  Corpus validation_;
  std::int64_t length_;
  std::int64_t micro_batch_size_;
  std::uint64_t seed_;
  // What follows these in `train_` is held out.
  std::int64_t training_tokens_;
};

}  // namespace muond
