#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace muond {

// One sample of a training batch, for a person to look at. explanation.proto describes the fields.
struct Sample {
  std::string source;
  // The job's key that names its files.
  std::string key;
  std::string file;
  // In a file of tokens or bytes, or among a .chats file's tokens.
  std::optional<std::int64_t> offset;
  // Among all tokens of its source.
  std::int64_t first_token = 0;
  std::optional<std::int64_t> index;
  std::optional<std::int64_t> stream;
  // It has one of these.
  std::vector<std::int64_t> tokens;
  std::string text;
  bool tokens_are_bytes = false;
};

}  // namespace muond
