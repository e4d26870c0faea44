#pragma once

#include "server/launch/model_helper.h"
#include "server/runs/intake/admission.h"

namespace muond {

// Resolves a job in the steps that need a helper too: it downloads a model, tokenizes the data, and
// counts the steps of `training.epochs`. Calls block, throw kInvalid, and are thread-safe.
class Preparer {
 public:
  Preparer(const Admission& admission, const ModelHelper& helper)
      : admission_(admission), helper_(helper) {}

  // Changes `written` only as `download` does.
  [[nodiscard]] ResolvedJob prepare(WrittenJob& written) const;

  // Replaces each name on the Hub by its folder and commit, and sets `data.python` if it is needed.
  void download(WrittenJob& written) const;
  void tokenize(ResolvedJob& resolved) const;

 private:
  const Admission& admission_;
  const ModelHelper& helper_;
};

}  // namespace muond
