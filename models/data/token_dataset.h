#pragma once

#include <ATen/core/Tensor.h>

#include <deque>
#include <map>

#include "models/data/conversations.h"
#include "models/data/corpus.h"

namespace muond {

// Two int64 [sequences, length] tensors on the CPU. A place with nothing to predict has kNoTarget.
struct TokenBatch {
  at::Tensor inputs;
  at::Tensor targets;
  // If the batch has conversations: by sequence, the lengths of its parts, none of which may attend
  // to another. What follows them is padding.
  std::vector<std::vector<std::int64_t>> lengths;
  // In validation, the name of a mixture's source.
  std::string source;

  // With `lengths`: each input's position in its part. A sequence's padding goes on from its last.
  [[nodiscard]] at::Tensor positions() const;
};

// A job's tokens, cut into sequences that do not overlap. Every batch is a pure function of the
// job.
class TokenDataset {
 public:
  // Throws kInvalid if the data cannot fill a batch.
  TokenDataset(const TokenDataSpec& data, const Batching& batching);

  // `index` counts micro-batches from the start of the run.
  [[nodiscard]] TokenBatch training_batch(std::int64_t index) const;
  // Reads that batch now, and keeps it until `training_batch` is next called. A read that fails is
  // left for that call to meet.
  void read_ahead(std::int64_t index) const;

  // Those of a training batch, and a batch of only one of them.
  [[nodiscard]] std::vector<Sample> samples(std::int64_t index) const;
  [[nodiscard]] TokenBatch sample_batch(std::int64_t index, std::int64_t sample) const;
  // Any tokens of the running text that this key names.
  void read_source(const std::string& key, std::int64_t first,
                   std::span<std::int64_t> tokens) const;
  [[nodiscard]] bool reads_bytes() const;

  // The validation batches predict each validation target exactly once.
  [[nodiscard]] std::int64_t validation_batches() const;
  [[nodiscard]] TokenBatch validation_batch(std::int64_t index) const;

  [[nodiscard]] std::int64_t epoch_samples() const;
  [[nodiscard]] const std::vector<ConversationCounts>& conversations() const { return counts_; }

  // What looks like a mistake. `expects_tokens` says that the model has a tokenizer of its own.
  [[nodiscard]] std::vector<std::string> warnings(bool expects_tokens) const;
  void add_to_digest(Hasher& digest) const;

 private:
  struct Part {
    std::unique_ptr<Sequences> sequences;
    std::string name;
    std::string key;
  };

  // Without `trains`, all of the files are for validation.
  void add_text(const TokenFiles& files, const std::vector<fs::path>& paths,
                const std::string& name, bool trains);
  void add_conversations(const TokenFiles& files, const std::vector<fs::path>& paths,
                         const std::string& name, bool trains);
  [[nodiscard]] std::int64_t batches_in(const Part& part) const;
  [[nodiscard]] std::vector<std::pair<const Part*, std::int64_t>> training_rows(
      std::int64_t index) const;
  [[nodiscard]] TokenBatch read(std::span<const std::pair<const Part*, std::int64_t>> rows) const;

  TokenDataSpec data_;
  Batching batching_;
  std::deque<Corpus> corpora_;
  std::vector<const Corpus*> trained_corpora_;
  std::map<std::string, const Corpus*> corpus_by_key_;
  std::deque<ConversationFile> conversation_files_;
  std::vector<ConversationCounts> counts_;
  std::vector<Part> training_;
  std::vector<double> weights_;
  std::vector<Part> validation_;
  // A key for validation that names a file which is trained on, if there is one.
  std::string overlapping_key_;
  // By its index.
  mutable std::optional<std::pair<std::int64_t, TokenBatch>> ahead_;
};

}  // namespace muond
