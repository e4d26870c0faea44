#include "models/data/token_dataset.h"

#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include <numeric>
#include <regex>
#include <set>

#include "core/base/fail.h"
#include "core/base/wording.h"
#include "models/data/sample_order.h"

namespace muond {
namespace {

// Running text: tokens `first` to `end` of a corpus. Only validation takes a last, short sequence.
class Stretch final : public Sequences {
 public:
  Stretch(const Corpus& corpus, std::int64_t first, std::int64_t end, std::int64_t length,
          bool takes_rest)
      : corpus_(corpus),
        first_(first),
        end_(end),
        length_(length),
        count_((end - first - 1 + (takes_rest ? length - 1 : 0)) / length) {}

  [[nodiscard]] std::int64_t count() const override { return count_; }

  void fill(std::int64_t sequence, const Row& row) const override {
    const std::int64_t start = first_ + sequence * std::ssize(row.inputs);
    std::vector<std::int64_t> tokens(std::min(std::ssize(row.inputs) + 1, end_ - start));
    corpus_.read(start, tokens);
    std::copy_n(tokens.begin(), std::min(tokens.size(), row.inputs.size()), row.inputs.begin());
    std::copy(tokens.begin() + 1, tokens.end(), row.targets.begin());
  }

  [[nodiscard]] std::vector<Sample> samples(std::int64_t sequence) const override {
    const std::int64_t start = first_ + sequence * length_;
    const auto [file, offset] = corpus_.locate(start);
    Sample sample{.file = file.path(),
                  .offset = offset,
                  .first_token = start,
                  .tokens = std::vector<std::int64_t>(std::min(length_ + 1, end_ - start)),
                  .tokens_are_bytes = file.is_text()};
    corpus_.read(start, sample.tokens);
    return {sample};
  }

 private:
  const Corpus& corpus_;
  std::int64_t first_;
  std::int64_t end_;
  std::int64_t length_;
  std::int64_t count_;
};

std::int64_t share_of(std::int64_t count, double fraction) {
  return static_cast<std::int64_t>(static_cast<double>(count) * fraction);
}

using Items = std::vector<Conversations::Item>;

// Into those to train on and those to validate on. The texts of one record stay together.
std::array<Items, 2> divide(const Items& items, const TokenDataSpec& data) {
  if (data.validation_fraction == 0) return {items, {}};
  const auto opens_record = [&](const Conversations::Item& item) {
    return !item.entry.is_same_record || &item == items.data();
  };
  const std::int64_t records = std::ranges::count_if(items, opens_record);
  const Split split{records, std::max<std::int64_t>(1, share_of(records, data.validation_fraction)),
                    data.holds_out_end};
  std::vector<bool> is_held_out(records);
  for (std::int64_t place = records - split.held_out; place < records; ++place)
    is_held_out[split.sample(place)] = true;
  std::array<Items, 2> parts;
  for (std::int64_t record = -1; const Conversations::Item& item : items) {
    if (opens_record(item)) ++record;
    parts[is_held_out[record] ? 1 : 0].push_back(item);
  }
  return parts;
}

bool is_json(const fs::path& path) {
  static const std::regex name(R"(\.(json|jsonl|ndjson)(\.txt)?$)", std::regex::icase);
  return std::regex_search(path.filename().string(), name);
}

// A shard that was made and never filled is all zeros.
bool has_one_token_only(const TokenFile& file) {
  constexpr std::int64_t kProbes = 8;
  std::vector<std::int64_t> tokens(std::min<std::int64_t>(file.size(), 4096));
  std::set<std::int64_t> seen;
  for (std::int64_t probe = 0; probe < kProbes && seen.size() < 2; ++probe) {
    file.read((file.size() - std::ssize(tokens)) * probe / (kProbes - 1), tokens);
    seen.insert(tokens.begin(), tokens.end());
  }
  return seen.size() == 1 && tokens.size() >= 64;
}

}  // namespace

at::Tensor TokenBatch::positions() const {
  at::Tensor all = at::zeros(inputs.sizes(), at::kLong);
  for (auto* row = all.data_ptr<std::int64_t>(); const std::vector<std::int64_t>& parts : lengths) {
    std::int64_t* const end = row + inputs.size(1);
    for (const std::int64_t length : parts) std::iota(std::exchange(row, row + length), end, 0);
    row = end;
  }
  return all;
}

TokenDataset::TokenDataset(const TokenDataSpec& data, const Batching& batching)
    : data_(data), batching_(batching) {
  std::set<fs::path> trained;
  const auto add = [&](const TokenFiles& files, const std::string& name, bool trains) {
    const std::vector<fs::path> paths = list_files(files);
    for (const fs::path& path : paths) {
      if (trains) trained.insert(fs::weakly_canonical(path));
      if (!trains && trained.contains(fs::weakly_canonical(path))) overlapping_key_ = files.key;
    }
    if (std::ranges::any_of(paths, ConversationFile::is_one)) {
      add_conversations(files, paths, name, trains);
    } else if (!paths.empty()) {
      add_text(files, paths, name, trains);
    }
  };
  for (const TokenSource& source : data.sources) {
    add(source.training, source.name, true);
    weights_.resize(training_.size(), source.weight);
  }
  for (const TokenSource& source : data.sources) add(source.validation, source.name, false);
  if (data.loss_on == "answers" && counts_.empty() && !training_.empty())
    refuse_key("data.loss_on", "is answers, but the data is running text, which has none");
}

void TokenDataset::add_text(const TokenFiles& files, const std::vector<fs::path>& paths,
                            const std::string& name, bool trains) {
  if (const auto json = std::ranges::find_if(paths, is_json);
      json != paths.end() && data_.format.empty() && !data_.takes_json_as_text) {
    refuse_key(
        files.key,
        "{} is JSON, whose braces and keys the model would learn; `data.tokenizer` reads its "
        "records, as in the job of `muonctl init --from MODEL`, and `data.format: text` says "
        "that bytes are meant",
        json->string());
  }
  const Corpus& corpus = corpora_.emplace_back(files.key, paths, data_);
  corpus_by_key_[files.key] = &corpus;
  const std::int64_t length = data_.sequence_length;
  const std::int64_t end =
      trains ? corpus.size() - share_of(corpus.size(), data_.validation_fraction) : 0;
  if (trains) {
    const std::int64_t batch_tokens = batching_.batch_size * length + 1;
    if (end < batch_tokens) {
      refuse_key(files.key,
                 "{} has {} tokens to train on, but one batch takes {}; give more data, or lower "
                 "training.batch_size or data.sequence_length",
                 files.paths[0], end, batch_tokens);
    }
    training_.push_back(
        {std::make_unique<Stretch>(corpus, 0, end, length, false), name, files.key});
    trained_corpora_.push_back(&corpus);
    if (data_.validation_fraction == 0) return;
  }
  if (corpus.size() - end < 2) refuse_key("data", "the validation data has fewer than two tokens");
  validation_.push_back(
      {std::make_unique<Stretch>(corpus, end, corpus.size(), length, true), name});
}

void TokenDataset::add_conversations(const TokenFiles& files, const std::vector<fs::path>& paths,
                                     const std::string& name, bool trains) {
  std::vector<Conversations::Item> items;
  for (const fs::path& path : paths) {
    if (!ConversationFile::is_one(path))
      refuse_key(files.key, "{} stands among conversations; data.mixture takes both",
                 path.string());
    const ConversationFile& file =
        conversation_files_.emplace_back(files.key, path, data_.vocab_size);
    for (const auto& entry : file.read_entries()) items.push_back({&file, entry});
  }
  const auto add = [&](std::span<const Conversations::Item> chosen, const std::string& key,
                       std::vector<Part>& parts) {
    auto packed = std::make_unique<Conversations>(chosen, key, data_);
    if (packed->count() == 0) {
      refuse_key(key,
                 "of its {}, none has an answer within data.sequence_length ({}); raise that, or "
                 "give more data",
                 counted(std::ssize(chosen), "conversation"), data_.sequence_length);
    }
    counts_.push_back(packed->counts());
    parts.push_back({std::move(packed), name, key});
  };
  if (!trains) return add(items, files.key, validation_);
  const auto [trained, held_out] = divide(items, data_);
  add(trained, files.key, training_);
  if (!held_out.empty()) add(held_out, "data.validation_fraction", validation_);
}

TokenBatch TokenDataset::read(std::span<const std::pair<const Part*, std::int64_t>> rows) const {
  const std::int64_t length = data_.sequence_length;
  TokenBatch batch{at::zeros({std::ssize(rows), length}, at::kLong),
                   at::full({std::ssize(rows), length}, kNoTarget, at::kLong)};
  bool has_conversations = false;
  for (std::int64_t offset = 0; const auto& [part, sequence] : rows) {
    const auto places = [&](const at::Tensor& all) {
      return std::span(all.data_ptr<std::int64_t>() + offset, length);
    };
    std::vector<std::int64_t>& lengths = batch.lengths.emplace_back();
    part->sequences->fill(sequence, {places(batch.inputs), places(batch.targets), lengths});
    has_conversations = has_conversations || !lengths.empty();
    if (lengths.empty()) lengths.push_back(length);
    offset += length;
  }
  if (!has_conversations) batch.lengths.clear();
  return batch;
}

void TokenDataset::read_ahead(std::int64_t index) const {
  try {
    ahead_.emplace(index, training_batch(index));
  } catch (const Error&) {
    ahead_.reset();
  }
}

TokenBatch TokenDataset::training_batch(std::int64_t index) const {
  if (auto ahead = std::exchange(ahead_, {}); ahead && ahead->first == index)
    return std::move(ahead->second);
  return read(training_rows(index));
}

std::vector<Sample> TokenDataset::samples(std::int64_t index) const {
  std::vector<Sample> all;
  for (const auto& [part, sequence] : training_rows(index)) {
    for (Sample& sample : part->sequences->samples(sequence)) {
      sample.source = part->name;
      sample.key = part->key;
      all.push_back(std::move(sample));
    }
  }
  return all;
}

TokenBatch TokenDataset::sample_batch(std::int64_t index, std::int64_t sample) const {
  for (const auto& row : training_rows(index)) {
    const std::int64_t count = std::ssize(row.first->sequences->samples(row.second));
    if (sample >= count) {
      sample -= count;
      continue;
    }
    TokenBatch batch = read({&row, 1});
    if (batch.lengths.empty()) return batch;
    const std::vector<std::int64_t>& lengths = batch.lengths.front();
    const std::int64_t start = std::reduce(lengths.begin(), lengths.begin() + sample);
    return {batch.inputs.narrow(1, start, lengths[sample]),
            batch.targets.narrow(1, start, lengths[sample]),
            {{lengths[sample]}}};
  }
  throw std::out_of_range("the micro-batch has fewer samples");
}

void TokenDataset::read_source(const std::string& key, std::int64_t first,
                               std::span<std::int64_t> tokens) const {
  corpus_by_key_.at(key)->read(first, tokens);
}

bool TokenDataset::reads_bytes() const {
  return !corpora_.empty() && corpora_.front().files().front().is_text();
}

std::vector<std::pair<const TokenDataset::Part*, std::int64_t>> TokenDataset::training_rows(
    std::int64_t index) const {
  std::vector<std::pair<const Part*, std::int64_t>> rows;
  for (std::int64_t row = 0; row < batching_.micro_batch_size; ++row) {
    const auto [source, position] = source_at(index * batching_.micro_batch_size + row, weights_);
    const Part& part = training_[source];
    rows.emplace_back(&part, sample_at(position, part.sequences->count(),
                                       batching_.seed + (std::uint64_t{source} << 40)));
  }
  return rows;
}

std::int64_t TokenDataset::batches_in(const Part& part) const {
  return (part.sequences->count() + batching_.micro_batch_size - 1) / batching_.micro_batch_size;
}

std::int64_t TokenDataset::validation_batches() const {
  std::int64_t batches = 0;
  for (const Part& part : validation_) batches += batches_in(part);
  return batches;
}

TokenBatch TokenDataset::validation_batch(std::int64_t index) const {
  auto part = validation_.begin();
  for (; index >= batches_in(*part); ++part) index -= batches_in(*part);
  const std::int64_t first = index * batching_.micro_batch_size;
  const std::int64_t end = std::min(first + batching_.micro_batch_size, part->sequences->count());
  std::vector<std::pair<const Part*, std::int64_t>> rows;
  for (std::int64_t sequence = first; sequence < end; ++sequence)
    rows.emplace_back(&*part, sequence);
  TokenBatch batch = read(rows);
  batch.source = part->name;
  return batch;
}

std::int64_t TokenDataset::epoch_samples() const {
  std::int64_t samples = 0;
  for (const Part& part : training_) samples += part.sequences->count();
  return samples;
}

std::vector<std::string> TokenDataset::warnings(bool expects_tokens) const {
  static const std::regex held_out("(^|[^a-z])(val|valid|validation|test)([^a-z]|$)");
  std::vector<std::string> warnings;
  for (const ConversationCounts& counted_here : counts_) {
    if (counted_here.cut + counted_here.dropped == 0) continue;
    warnings.push_back(fmt::format(
        "{}: {} lost {} to data.sequence_length ({}), and {} without an answer in that length {} "
        "left out",
        counted_here.key, counted(counted_here.cut, "conversation"),
        counted(counted_here.cut_tokens, "token"), data_.sequence_length, counted_here.dropped,
        counted_here.dropped == 1 ? "is" : "are"));
  }
  if (!training_.empty() && epoch_samples() < batching_.batch_size) {
    warnings.push_back(
        fmt::format("the data fills only {}, so each step of {} takes some more than once",
                    counted(epoch_samples(), "sequence"), batching_.batch_size));
  }
  if (!overlapping_key_.empty()) {
    warnings.push_back(fmt::format(
        "{} has data that is also trained on, so the validation loss cannot show overfitting",
        overlapping_key_));
  }
  for (const Corpus& corpus : corpora_) {
    const auto blank = std::ranges::find_if(corpus.files(), has_one_token_only);
    if (blank == corpus.files().end()) continue;
    warnings.push_back(fmt::format("{} seems to hold one token over and over; was it ever filled?",
                                   blank->path().string()));
  }
  for (const Corpus* corpus : trained_corpora_) {
    const std::vector<TokenFile>& files = corpus->files();
    if (files.front().is_text() && expects_tokens) {
      warnings.push_back(fmt::format(
          "{} is read as one token per byte, not through the model's tokenizer; `data.tokenizer` "
          "or `python -m muond tokenize` makes its tokens, and `data.format: text` says that bytes "
          "are meant",
          files.front().path().string()));
    }
    const auto odd =
        std::ranges::find_if(files, [](const TokenFile& file) { return !file.warning().empty(); });
    if (odd != files.end()) {
      warnings.push_back(fmt::format("{} is read as text, a token per byte, but {}",
                                     odd->path().string(), odd->warning()));
    }
    const auto suspect = std::ranges::find_if(files, [](const TokenFile& file) {
      return std::regex_search(file.path().stem().string(), held_out);
    });
    if (files.size() > 1 && suspect != files.end()) {
      warnings.push_back(
          fmt::format("{} is trained on, though its name suggests that it is for validation",
                      suspect->path().string()));
    }
  }
  return warnings;
}

void TokenDataset::add_to_digest(Hasher& digest) const {
  for (const Corpus& corpus : corpora_) corpus.add_to_digest(digest.add(corpus.size()));
  for (const ConversationFile& file : conversation_files_) file.add_to_digest(digest);
}

}  // namespace muond
