#pragma once

#include <deque>
#include <optional>

#include "common/judging/findings.h"
#include "common/judging/goal.h"

namespace muond {

// The rules that go by a run's rows of metrics. Steps may be missing between the rows.
class LossRules {
 public:
  // Both outlive it.
  LossRules(const v1::Job& job, Findings& findings) : job_(job), goal_(job), findings_(findings) {}

  void see(const v1::StepMetrics& row);

  // How the loss has grown, if each of the last few is a quarter above the first, and beyond noise.
  [[nodiscard]] std::optional<std::string> growth() const;
  // The usual loss of the first steps, and of the last.
  [[nodiscard]] std::pair<double, double> ends() const;

 private:
  void see_spike(const v1::StepMetrics& row);
  void see_logits(const v1::StepMetrics& row);
  void see_evaluation(const v1::StepMetrics& row);
  void see_times(const v1::StepMetrics& row);

  const v1::Job& job_;
  Goal goal_;
  Findings& findings_;
  std::int64_t step_ = 0;
  std::vector<double> first_losses_;
  std::deque<double> losses_;
  // Whether the last row had a finite one.
  bool has_loss_ = false;
  // Rows in a row whose loss was a quarter above the first, or not finite.
  int high_rows_ = 0;
  std::int64_t last_spike_ = 0;
  std::optional<double> first_logit_;
  std::optional<double> first_score_;
  std::optional<v1::Standing> best_;
  double loss_at_best_ = 0;
  int worse_evaluations_ = 0;
  int starved_steps_ = 0;
};

}  // namespace muond
