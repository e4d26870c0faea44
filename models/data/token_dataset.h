#pragma once

#include <ATen/core/Tensor.h>

#include <deque>

#include "models/data/corpus.h"

namespace muond {

// Two int64 [sequences, length] tensors on the CPU. A target past the data's end is kNoTarget.
struct TokenBatch {
  at::Tensor inputs;
  at::Tensor targets;
};

// A job's tokens, cut into sequences that do not overlap. Every batch is a pure function of the
// job.
class TokenDataset {
 public:
  // Throws kInvalid if the data cannot fill a batch.
  TokenDataset(const TokenDataSpec& data, const Batching& batching);

  // `index` counts micro-batches from the start of the run.
  [[nodiscard]] TokenBatch training_batch(std::int64_t index) const;

  // The validation batches predict each validation token but a source's first exactly once.
  [[nodiscard]] std::int64_t validation_batches() const;
  [[nodiscard]] TokenBatch validation_batch(std::int64_t index) const;

  // What looks like a mistake. `expects_tokens` says that the model has a tokenizer of its own.
  [[nodiscard]] std::vector<std::string> doubts(bool expects_tokens) const;
  void add_to_digest(Hasher& digest) const;

 private:
  // Tokens `first` to `end` of a corpus.
  struct Stretch {
    const Corpus* corpus;
    std::int64_t first;
    std::int64_t end;

    [[nodiscard]] std::int64_t targets() const { return end - first - 1; }
  };

  void add_source(const TokenSource& source, const TokenDataSpec& data, std::int64_t batch_size);
  [[nodiscard]] std::int64_t batches_in(const Stretch& stretch) const;
  // Each row is the sequence at a stretch's start.
  [[nodiscard]] TokenBatch read(const std::vector<Stretch>& rows) const;

  std::int64_t length_;
  std::int64_t micro_batch_size_;
  std::uint64_t seed_;
  std::deque<Corpus> corpora_;
  std::vector<Stretch> training_;
  std::vector<double> weights_;
  std::vector<Stretch> validation_;
};

}  // namespace muond
