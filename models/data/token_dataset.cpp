#include "models/data/token_dataset.h"

#include <ATen/ops/full.h>

#include <regex>

#include "core/base/fail.h"
#include "models/data/sample_order.h"

namespace muond {

TokenDataset::TokenDataset(const TokenDataSpec& data, const Batching& batching)
    : length_(data.sequence_length),
      micro_batch_size_(batching.micro_batch_size),
      seed_(batching.seed) {
  for (const TokenSource& source : data.training) add_source(source, data, batching.batch_size);
  if (data.validation) {
    const Corpus& corpus = corpora_.emplace_back(*data.validation, data);
    validation_.push_back({&corpus, 0, corpus.size()});
  }
  if (std::ranges::any_of(validation_, [](const Stretch& held) { return held.targets() < 1; })) {
    refuse_key("data", "the validation data has fewer than two tokens");
  }
}

void TokenDataset::add_source(const TokenSource& source, const TokenDataSpec& data,
                              std::int64_t batch_size) {
  const Corpus& corpus = corpora_.emplace_back(source, data);
  const double fraction = data.validation_fraction;
  const std::int64_t end =
      corpus.size() - static_cast<std::int64_t>(static_cast<double>(corpus.size()) * fraction);
  const std::int64_t batch_tokens = batch_size * length_ + 1;
  if (end < batch_tokens) {
    refuse_key(source.key,
               "{} has {} tokens to train on, but one batch takes {}; give more data, or lower "
               "training.batch_size or data.sequence_length",
               source.paths[0], end, batch_tokens);
  }
  training_.push_back({&corpus, 0, end});
  weights_.push_back(source.weight);
  if (fraction > 0) validation_.push_back({&corpus, end, corpus.size()});
}

TokenBatch TokenDataset::read(const std::vector<Stretch>& rows) const {
  const at::Tensor windows = at::full({std::ssize(rows), length_ + 1}, kNoTarget, at::kLong);
  for (auto* window = windows.data_ptr<std::int64_t>(); const Stretch& row : rows) {
    row.corpus->read(row.first, std::span(window, std::min(length_ + 1, row.end - row.first)));
    window += length_ + 1;
  }
  return {windows.narrow(1, 0, length_).clamp_min(0), windows.narrow(1, 1, length_).contiguous()};
}

TokenBatch TokenDataset::training_batch(std::int64_t index) const {
  std::vector<Stretch> rows;
  for (std::int64_t row = 0; row < micro_batch_size_; ++row) {
    const auto [source, position] = source_at(index * micro_batch_size_ + row, weights_);
    Stretch& own = rows.emplace_back(training_[source]);
    own.first =
        sample_at(position, own.targets() / length_, seed_ + (std::uint64_t{source} << 40)) *
        length_;
  }
  return read(rows);
}

std::int64_t TokenDataset::batches_in(const Stretch& stretch) const {
  const std::int64_t per_batch = micro_batch_size_ * length_;
  return (stretch.targets() + per_batch - 1) / per_batch;
}

std::int64_t TokenDataset::validation_batches() const {
  std::int64_t batches = 0;
  for (const Stretch& stretch : validation_) batches += batches_in(stretch);
  return batches;
}

TokenBatch TokenDataset::validation_batch(std::int64_t index) const {
  auto source = validation_.begin();
  for (; index >= batches_in(*source); ++source) index -= batches_in(*source);
  Stretch rest = *source;
  rest.first += index * micro_batch_size_ * length_;
  std::vector<Stretch> rows;
  for (; rest.targets() > 0 && std::ssize(rows) < micro_batch_size_; rest.first += length_)
    rows.push_back(rest);
  return read(rows);
}

std::vector<std::string> TokenDataset::doubts(bool expects_tokens) const {
  static const std::regex held_out("(^|[^a-z])(val|valid|validation|test)([^a-z]|$)");
  std::vector<std::string> doubts;
  for (const Stretch& source : training_) {
    const std::vector<TokenFile>& files = source.corpus->files();
    if (files.front().is_text() && expects_tokens) {
      doubts.push_back(fmt::format(
          "{} is read as one token per byte, not through the model's tokenizer; `python -m muond "
          "tokenize` makes its tokens, and `data.format: text` says that bytes are meant",
          files.front().path().string()));
    }
    const auto suspect = std::ranges::find_if(files, [](const TokenFile& file) {
      return std::regex_search(file.path().stem().string(), held_out);
    });
    if (files.size() > 1 && suspect != files.end()) {
      doubts.push_back(
          fmt::format("{} is trained on, though its name suggests that it is for validation",
                      suspect->path().string()));
    }
  }
  return doubts;
}

void TokenDataset::add_to_digest(Hasher& digest) const {
  for (const Corpus& corpus : corpora_) corpus.add_to_digest(digest.add(corpus.size()));
}

}  // namespace muond
