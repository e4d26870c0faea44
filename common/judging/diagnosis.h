#pragma once

#include "common/judging/update_rules.h"

namespace muond {

// Finds what is wrong with a run, from its rows in the order of their steps. A live run's warnings
// and `muonctl explain` both come from here. docs/explaining.md has the rules.
class Diagnosis {
 public:
  // `job` outlives it.
  explicit Diagnosis(const v1::Job& job)
      : losses_(job, findings_), updates_(job, losses_, findings_) {}
  Diagnosis(const Diagnosis&) = delete;
  Diagnosis& operator=(const Diagnosis&) = delete;

  // What a step's row cannot tell, but its worker knows: the names of parameters.
  struct Details {
    std::vector<std::string> non_finite;
    std::vector<std::string> collapsed;
  };
  void see(const v1::StepMetrics& row, std::span<const v1::ParameterStats> parameters = {},
           const Details& details = {});
  // Sees what the run has stored up to `last_step`, and of its rows those for which `wants(step)`
  // and those that were evaluated.
  void read(const RunFolder& folder, std::int64_t last_step,
            const std::function<bool(std::int64_t)>& wants);

  // In the order in which they were found.
  [[nodiscard]] const std::vector<Finding>& findings() const { return findings_.all(); }
  // The same and any divergence, with the causes before what follows from them.
  [[nodiscard]] std::vector<Finding> verdict() const;
  [[nodiscard]] std::optional<std::string> growth() const { return losses_.growth(); }

 private:
  Findings findings_;
  LossRules losses_;
  UpdateRules updates_;
  std::int64_t step_ = 0;
  std::int64_t skipped_steps_ = 0;
};

}  // namespace muond
