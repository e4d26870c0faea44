#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "models/data/input_file.h"

namespace muond {

// One file of tokens, in any of the formats of docs/reference/formats.md. Errors are as
// InputFile's.
class TokenFile {
 public:
  // `format` is the job's `data.format`. Checks the header, the size and a sample of the tokens.
  TokenFile(std::string key, fs::path path, const std::string& format, std::int64_t vocab_size);

  [[nodiscard]] std::int64_t size() const { return (file_.size() - start_) / type_.bytes; }
  [[nodiscard]] const fs::path& path() const { return path_; }
  [[nodiscard]] bool is_text() const {
    return type_.bytes == 1 && start_ == 0 && path_.extension() != ".bin";
  }
  // If it is taken for text only for want of another way, why that may be wrong and what to do.
  [[nodiscard]] std::string_view warning() const { return doubt_; }
  // Checks each token.
  void read(std::int64_t first, std::span<std::int64_t> tokens) const;
  void add_to_digest(Hasher& digest) const;

 private:
  struct Integer {
    int bytes = 1;
    bool is_signed = false;
  };

  [[noreturn]] void refuse(const std::string& problem) const;
  void require_tokens(std::uint64_t count) const;
  void find_tokens(const std::string& format);
  void find_after_npy_header();
  void find_after_shard_header();
  void check_not_wider() const;
  void find_by_datatrove_index(const fs::path& index_path);
  void find_by_megatron_index(const fs::path& index_path);

  std::string key_;
  fs::path path_;
  std::int64_t vocab_size_;
  InputFile file_;
  // Where the tokens begin, after any header.
  std::int64_t start_ = 0;
  // A pair's other file, which stays open so that the run is bound to it.
  std::optional<InputFile> index_;
  Integer type_;
  std::string_view doubt_;
};

}  // namespace muond
