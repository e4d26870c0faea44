#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "common/file.h"
#include "common/hash.h"

namespace muond {

// Text files joined end to end and read as one token per byte. They are mapped, not loaded.
class Corpus {
 public:
  // Each source is a file, a folder or a glob. Throws kInvalid, with `key` first, for a source that
  // names nothing, an empty file, or a byte outside the vocabulary.
  Corpus(const std::string& key, const std::vector<std::string>& sources, std::int64_t vocab_size);

  [[nodiscard]] std::int64_t size() const { return ends_.empty() ? 0 : ends_.back(); }

  void read(std::int64_t first, std::span<std::int64_t> tokens) const;

  // Of the contents, not of the names.
  void add_to_digest(Hasher& digest) const;

 private:
  std::vector<MappedFile> files_;
  std::vector<std::int64_t> ends_;
};

// Covers all of a file up to 256 MiB. Of a larger one it covers the size and 256 evenly spaced MiB,
// so that starting a run never has to read terabytes.
void add_file_to_digest(std::string_view bytes, Hasher& digest);

}  // namespace muond
