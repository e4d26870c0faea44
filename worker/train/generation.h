#pragma once

#include <set>

#include "models/data/vocabulary.h"
#include "worker/train/engine.h"

namespace muond {

// Continues the prompts of `training.samples`, always with the likeliest token. Each rank takes
// some of the prompts, and each token is one forward pass, so it works with sharded weights too.
class Generator {
 public:
  // `tokenizer` is the run's copy. Throws kInvalid for prompts that nothing can tokenize.
  Generator(const v1::Job& job, const Workload& workload, const fs::path& tokenizer);

  // Collective. Returns false, and adds nothing, if `interrupted` returned true.
  [[nodiscard]] bool add_samples(Engine& engine, Communicator& comm,
                                 const std::function<bool()>& interrupted,
                                 v1::Evaluation& found) const;

 private:
  const Workload& workload_;
  v1::Samples keys_;
  std::size_t context_;
  std::vector<std::vector<std::int64_t>> prompts_;
  std::set<std::int64_t> stop_tokens_;
  Vocabulary vocabulary_;
};

// Whether an evaluation has anything to give.
[[nodiscard]] inline bool is_evaluated(const v1::Job& job, const Workload& workload) {
  return workload.validation_batches() > 0 || workload.judges() || job.training().has_samples();
}

}  // namespace muond
