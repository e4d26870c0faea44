#pragma once

#include <map>

#include "models/data/token_dataset.h"
#include "models/data/vocabulary.h"
#include "muond/v1/explanation.pb.h"

namespace muond {

// Tells of samples in the terms of the job: by the user's own files, and as text.
class SampleList {
 public:
  // Both outlive it. `tokens` is null but for a language model.
  SampleList(const v1::Job& job, const TokenDataset* tokens, const fs::path& tokenizer);

  // Adds one, with as much of its text as a message of `count` samples has room for.
  v1::Explanation::Sample& add(const Sample& sample, std::int64_t count, v1::Explanation& found);

 private:
  void place_in_records(const Sample& sample, v1::Explanation::Sample& told);
  [[nodiscard]] const std::vector<fs::path>& files_of(const std::string& key);

  const v1::Job& job_;
  const TokenDataset* tokens_;
  Vocabulary vocabulary_;
  Vocabulary bytes_ = Vocabulary::of_bytes();
  // By the job's key.
  std::map<std::string, std::vector<fs::path>> files_;
};

}  // namespace muond
