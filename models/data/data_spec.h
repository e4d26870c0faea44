#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace muond {

// A job's data as plain structs. The fields mean what the job's keys of those names do.

struct Batching {
  std::int64_t batch_size = 1;
  std::int64_t micro_batch_size = 1;
  std::uint64_t seed = 0;
};

// Files, folders, globs or Megatron prefixes, and the job's key that names them.
struct TokenFiles {
  std::string key;
  std::vector<std::string> paths;
  bool reads_dataset_notes = false;
};

// Either of its sets of files may be empty.
struct TokenSource {
  TokenFiles training;
  TokenFiles validation;
  double weight = 1;
  // Only a mixture's sources have names.
  std::string name;
};

struct TokenDataSpec {
  std::vector<TokenSource> sources;
  double validation_fraction = 0;
  bool holds_out_end = false;
  // Release 0.2.0 took JSON for text.
  bool takes_json_as_text = false;
  // Empty to go by each file's name and header.
  std::string format;
  std::int64_t sequence_length = 0;
  std::int64_t vocab_size = 0;
  bool packs = true;
  // Empty for the default.
  std::string loss_on;
};

// What became of one source's conversations. plan.proto describes the fields.
struct ConversationCounts {
  std::string key;
  std::int64_t conversations = 0;
  std::int64_t sequences = 0;
  std::int64_t tokens = 0;
  std::int64_t targets = 0;
  std::int64_t cut = 0;
  std::int64_t cut_tokens = 0;
  std::int64_t dropped = 0;
  std::int64_t longest = 0;
  double unused = 0;
  std::vector<std::pair<std::string, bool>> sample;
};

// One loss of an exported model, with its files.
struct TaskSpec {
  // Empty for a model's only task.
  std::string name;
  std::string train;
  std::optional<std::string> validation;
  double validation_fraction = 0;
  double weight = 1;
  bool holds_out_end = false;
};

// A position in a batch that has nothing to predict.
inline constexpr std::int64_t kNoTarget = -100;

}  // namespace muond
