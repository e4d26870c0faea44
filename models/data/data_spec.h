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
struct TokenSource {
  std::string key;
  std::vector<std::string> paths;
  double weight = 1;
};

struct TokenDataSpec {
  std::vector<TokenSource> training;
  std::optional<TokenSource> validation;
  double validation_fraction = 0;
  // Empty to go by each file's name and header.
  std::string format;
  std::int64_t sequence_length = 0;
  std::int64_t vocab_size = 0;
};

// One loss of an exported model, with its files.
struct TaskSpec {
  // Empty for a model's only task.
  std::string name;
  std::string train;
  std::optional<std::string> validation;
  double validation_fraction = 0;
  double weight = 1;
};

// A position in a batch that has nothing to predict.
inline constexpr std::int64_t kNoTarget = -100;

}  // namespace muond
