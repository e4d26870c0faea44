#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/base/file.h"

namespace muond {

// The bytes that each token of a tokenizer.json stands for, so that a rank or a helper without
// Python can show tokens as text. It knows byte-level BPE, SentencePiece and WordPiece.
class Vocabulary {
 public:
  // Token b is byte b.
  [[nodiscard]] static Vocabulary of_bytes();
  // Without a readable file there, it knows no token.
  [[nodiscard]] static Vocabulary in_folder(const fs::path& folder);

  [[nodiscard]] bool is_empty() const { return pieces_.empty(); }
  // A token that it does not know shows as its number. The text may end within a character.
  [[nodiscard]] std::string decode(std::span<const std::int64_t> tokens) const;

 private:
  std::vector<std::string> pieces_;
};

}  // namespace muond
