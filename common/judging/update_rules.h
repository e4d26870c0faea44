#pragma once

#include <map>
#include <span>

#include "common/judging/loss_rules.h"

namespace muond {

// The rules that go by the parameters' statistics. Each looks at the median tensor of a group,
// Muon's or AdamW's, so that one odd tensor decides nothing.
class UpdateRules {
 public:
  // All outlive it.
  UpdateRules(const v1::Job& job, const LossRules& losses, Findings& findings)
      : job_(job), losses_(losses), findings_(findings) {}

  // A step that `losses` has seen, with all of its rows if it was measured. `collapsed` are
  // matrices whose momentum was below `eps`.
  void see(const v1::StepMetrics& metrics, std::span<const v1::ParameterStats> rows,
           std::vector<std::string> collapsed);

  // The key of the rate that has moved the weights most.
  [[nodiscard]] std::string faster_rate() const;

 private:
  struct Group {
    // The largest step so far, as a share of the weights' size at the start, and where it was.
    double largest_move = 0;
    std::int64_t step_of_largest = 0;
    // The largest rate so far, with the scale for the shape.
    double effective_lr = 0;
    // Both as they would be at the peak of the group's schedule.
    double move_at_peak = 0;
    double lr_at_peak = 0;
  };

  void see_collapse(std::int64_t step, std::vector<std::string> names);
  // `peak_factor` is the group's peak rate over its rate at this step.
  void see_group(const std::string& name, double peak_factor,
                 const std::vector<const v1::ParameterStats*>& rows);
  [[nodiscard]] bool is_too_fast(const std::string& name, const Group& group) const;
  void see_high_rates(std::int64_t step);
  void see_low_rates(std::int64_t step);
  [[nodiscard]] Findings::Text about_collapse(const std::string& evidence, const char* key) const;
  // It advises the rate times `factor`.
  [[nodiscard]] Findings::Text about_rate(const std::string& group, const std::string& evidence,
                                          double factor) const;

  const v1::Job& job_;
  const LossRules& losses_;
  Findings& findings_;
  // By a parameter's name: its root mean square before its first measured step.
  std::map<std::string, double> start_sizes_;
  // By `muon` or `adamw`.
  std::map<std::string, Group> groups_;
  double clip_factor_ = 1;
  std::optional<std::int64_t> first_step_;
  std::set<std::string> collapsed_;
};

}  // namespace muond
