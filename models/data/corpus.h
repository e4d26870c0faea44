#pragma once

#include <google/protobuf/repeated_ptr_field.h>

#include <vector>

#include "models/data/token_file.h"
#include "muond/v1/job.pb.h"

namespace muond {

// Token files joined end to end.
class Corpus {
 public:
  // Each source is a file, a folder, a glob, or a Megatron prefix. Throws kInvalid, with `key`
  // first.
  Corpus(const std::string& key, const google::protobuf::RepeatedPtrField<std::string>& sources,
         const v1::Job& job);

  [[nodiscard]] std::int64_t size() const { return ends_.empty() ? 0 : ends_.back(); }

  [[nodiscard]] const std::vector<TokenFile>& files() const { return files_; }

  void read(std::int64_t first, std::span<std::int64_t> tokens) const;

  // Of the contents, not of the names.
  void add_to_digest(Hasher& digest) const;

 private:
  std::vector<TokenFile> files_;
  std::vector<std::int64_t> ends_;
};

}  // namespace muond
