#pragma once

#include <optional>
#include <string>

#include "common/formats/run_folder.h"
#include "muond/v1/checkpoint.pb.h"

namespace muond {

// Judges evaluations as a job's `training.best` says.
class Goal {
 public:
  explicit Goal(const v1::Job& job);

  [[nodiscard]] const std::string& metric() const { return metric_; }
  // Lower is better.
  [[nodiscard]] double cost(double score) const { return is_max_ ? -score : score; }

  // Nothing if the step was not evaluated, or the metric was not finite.
  [[nodiscard]] std::optional<double> score(const v1::StepMetrics& row) const;
  [[nodiscard]] std::optional<double> score(const v1::Manifest& saved,
                                            const RunFolder& folder) const;

  // Whether this goal would have judged as `standing` was.
  [[nodiscard]] bool made(const v1::Standing& standing) const {
    return standing.metric() == metric_ && (standing.goal() == "max") == is_max_ &&
           standing.is_result() == is_result_;
  }
  // Takes the next evaluation into account. Of equal scores the earlier wins.
  void advance(std::optional<v1::Standing>& standing, const v1::StepMetrics& row) const;

 private:
  std::string metric_;
  bool is_max_;
  bool is_result_;
};

[[nodiscard]] inline double cost_of(const v1::Standing& standing) {
  return standing.goal() == "max" ? -standing.score() : standing.score();
}

[[nodiscard]] bool is_evaluated(const v1::StepMetrics& row);
// Gives a checkpoint the results of its step's evaluation.
void keep_evaluation(const v1::StepMetrics& row, v1::Manifest& manifest);

}  // namespace muond
