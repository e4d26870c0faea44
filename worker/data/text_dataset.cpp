#include "worker/data/text_dataset.h"

#include <ATen/ops/full.h>

#include "common/fail.h"
#include "worker/data/sample_order.h"

namespace muond {
namespace {

std::vector<std::string> as_vector(const google::protobuf::RepeatedPtrField<std::string>& sources) {
  return {sources.begin(), sources.end()};
}

// Reads a sequence and its last target from each start. What lies past the corpus has no target.
TokenBatch read_windows(const Corpus& corpus, const std::vector<std::int64_t>& starts,
                        std::int64_t length) {
  const at::Tensor windows = at::full({std::ssize(starts), length + 1}, kNoTarget, at::kLong);
  for (auto* row = windows.data_ptr<std::int64_t>(); const std::int64_t start : starts) {
    corpus.read(start, std::span(row, std::min(length + 1, corpus.size() - start)));
    row += length + 1;
  }
  return {windows.narrow(1, 0, length).clamp_min(0), windows.narrow(1, 1, length).contiguous()};
}

}  // namespace

TextDataset::TextDataset(const v1::Job& job)
    : train_("data.train", as_vector(job.data().train()), job.model().vocab_size()),
      validation_("data.validation", as_vector(job.data().validation()), job.model().vocab_size()),
      length_(job.data().sequence_length()),
      micro_batch_size_(job.training().micro_batch_size()),
      seed_(job.training().seed()),
      training_tokens_(train_.size() -
                       static_cast<std::int64_t>(static_cast<double>(train_.size()) *
                                                 job.data().validation_fraction())) {
  if (training_samples() < job.training().batch_size()) {
    fail(ErrorKind::kInvalid,
         "data.train: {} has {} tokens to train on, but one batch takes {}; give more text, or "
         "lower "
         "training.batch_size or data.sequence_length",
         job.data().train(0), training_tokens_, job.training().batch_size() * length_ + 1);
  }
  if ((validation_.size() > 0 || job.data().validation_fraction() > 0) &&
      validation_targets() == 0) {
    fail(ErrorKind::kInvalid, "data: the validation text has fewer than two tokens");
  }
}

TokenBatch TextDataset::training_batch(std::int64_t index) const {
  std::vector<std::int64_t> starts(micro_batch_size_);
  for (std::int64_t position = index * micro_batch_size_; std::int64_t& start : starts) {
    start = sample_at(position++, training_samples(), seed_) * length_;
  }
  return read_windows(train_, starts, length_);
}

std::int64_t TextDataset::validation_targets() const {
  return std::max<std::int64_t>(0, validation_.size() + train_.size() - training_tokens_ - 1);
}

std::int64_t TextDataset::validation_batches() const {
  const std::int64_t per_batch = micro_batch_size_ * length_;
  return (validation_targets() + per_batch - 1) / per_batch;
}

TokenBatch TextDataset::validation_batch(std::int64_t index) const {
  const bool held_out = validation_.size() == 0;
  const std::int64_t first = index * micro_batch_size_ * length_;
  const std::int64_t end = std::min(first + micro_batch_size_ * length_, validation_targets());
  std::vector<std::int64_t> starts;
  for (std::int64_t start = first; start < end; start += length_) {
    starts.push_back(held_out ? training_tokens_ + start : start);
  }
  return read_windows(held_out ? train_ : validation_, starts, length_);
}

std::string TextDataset::digest() const {
  Hasher digest;
  train_.add_to_digest(digest);
  digest.add("validation");
  validation_.add_to_digest(digest);
  return digest.hex();
}

}  // namespace muond
