#pragma once

#include "models/data/input_file.h"

namespace muond {

// A .chats file, as python/muond/_tokenize/token_files.py writes it and docs/reference/formats.md
// describes it. Errors are as InputFile's.
class ConversationFile {
 public:
  // Set in a token that belongs to an answer.
  static constexpr std::uint32_t kAnswerBit = 1U << 31;

  struct Entry {
    // In tokens.
    std::int64_t first = 0;
    std::uint32_t length = 0;
    // How many of the tokens after the first are answers, and the place of the first that is.
    std::uint32_t answers = 0;
    std::uint32_t first_answer = 0;
    // It is a further text of the record that the entry before it is of.
    bool is_same_record = false;
  };

  [[nodiscard]] static bool is_one(const fs::path& path) { return path.extension() == ".chats"; }

  // Checks the header, the size and the largest token.
  ConversationFile(const std::string& key, const fs::path& path, std::int64_t vocab_size);

  [[nodiscard]] const fs::path& path() const { return file_.path(); }
  [[nodiscard]] std::vector<Entry> read_entries() const;
  // With their kAnswerBit.
  [[nodiscard]] std::vector<std::uint32_t> read(std::int64_t first, std::int64_t count) const;

  // The start of the first conversation: each part's text, and whether it is an answer.
  [[nodiscard]] const std::vector<std::pair<std::string, bool>>& sample() const { return sample_; }
  void add_to_digest(Hasher& digest) const { file_.add_to_digest(digest); }

 private:
  [[noreturn]] void refuse(const std::string& problem) const;
  void check_token(std::int64_t token) const;

  std::string key_;
  std::int64_t vocab_size_;
  InputFile file_;
  std::int64_t conversations_ = 0;
  std::int64_t tokens_ = 0;
  std::vector<std::pair<std::string, bool>> sample_;
};

}  // namespace muond
