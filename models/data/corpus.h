#pragma once

#include <vector>

#include "models/data/data_spec.h"
#include "models/data/token_file.h"

namespace muond {

// In the order in which they are joined. Throws kInvalid for a path that matches nothing.
[[nodiscard]] std::vector<fs::path> list_files(const TokenFiles& files);

// Token files joined end to end.
class Corpus {
 public:
  // Throws kInvalid.
  Corpus(const std::string& key, const std::vector<fs::path>& paths, const TokenDataSpec& data);

  [[nodiscard]] std::int64_t size() const { return ends_.empty() ? 0 : ends_.back(); }

  [[nodiscard]] const std::vector<TokenFile>& files() const { return files_; }

  // The file that has this token, and the token's place in it.
  [[nodiscard]] std::pair<const TokenFile&, std::int64_t> locate(std::int64_t token) const;
  void read(std::int64_t first, std::span<std::int64_t> tokens) const;

  // The digest covers the files' contents, and not their names.
  void add_to_digest(Hasher& digest) const;

 private:
  std::vector<TokenFile> files_;
  std::vector<std::int64_t> ends_;
};

}  // namespace muond
