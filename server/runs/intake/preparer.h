#pragma once

#include <map>
#include <set>

#include "server/launch/model_helper.h"
#include "server/runs/intake/admission.h"

namespace muond {

// The run that a request goes on from, if any, and what the request changes.
struct Earlier {
  const v1::Run* run = nullptr;
  v1::Overrides overrides;
};

// Resolves the jobs of one request in the steps that need a helper too: it downloads a model,
// tokenizes the data, and counts the steps of `training.epochs`. What several jobs share is done
// once. An earlier run's own tokenizer and tokens serve, unless the overrides ask for others. Calls
// block, and throw kInvalid.
class Preparer {
 public:
  Preparer(const Admission& admission, const ModelHelper& helper, Earlier earlier = {})
      : admission_(admission), helper_(helper), earlier_(std::move(earlier)) {}

  // Changes `written` as `download` does, and gives it `model.lora.train_embeddings` if the tokens
  // call for that.
  [[nodiscard]] ResolvedJob prepare(WrittenJob& written);

  // Replaces each URL by its copy and each name on the Hub by its folder and commit, and sets
  // `data.python` and `data.date` if they are needed.
  void download(WrittenJob& written);
  // Only the URLs.
  void fetch_data(WrittenJob& written);
  void tokenize(ResolvedJob& resolved);

 private:
  void check_trackers(const WrittenJob& written);
  void download_named(WrittenJob& written);
  [[nodiscard]] std::int64_t epoch_samples(const ResolvedJob& resolved);

  const Admission& admission_;
  const ModelHelper& helper_;
  Earlier earlier_;
  // Each is by the keys that decide it.
  std::map<std::string, v1::Job> downloads_;
  std::map<std::string, std::string> fetched_;
  std::map<std::string, v1::HelperReply> tokens_;
  std::map<std::string, std::int64_t> epoch_samples_;
  std::set<std::string> checked_trackers_;
};

}  // namespace muond
