#pragma once

#include <vector>

#include "models/data/data_spec.h"
#include "models/data/token_file.h"

namespace muond {

// Token files joined end to end.
class Corpus {
 public:
  // Throws kInvalid.
  Corpus(const TokenSource& files, const TokenDataSpec& data);

  [[nodiscard]] std::int64_t size() const { return ends_.empty() ? 0 : ends_.back(); }

  [[nodiscard]] const std::vector<TokenFile>& files() const { return files_; }

  void read(std::int64_t first, std::span<std::int64_t> tokens) const;

  // The digest covers the files' contents, and not their names.
  void add_to_digest(Hasher& digest) const;

 private:
  std::vector<TokenFile> files_;
  std::vector<std::int64_t> ends_;
};

}  // namespace muond
