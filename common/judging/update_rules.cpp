#include "common/judging/update_rules.h"

#include <fmt/format.h>

#include <cmath>

#include "common/formats/experiment.h"
#include "core/base/wording.h"

namespace muond {
namespace {

// The size of a step, as a share of the weights' size at the start. The first is too large in any
// case.
constexpr double kLargeMove = 1.5;
constexpr double kMoveIfLossGrows = 0.002;
constexpr double kMoveIfLogitsGrow = 0.2;
// Beside Muon, AdamW has only tables and heads, which bear larger steps.
constexpr double kLargeMoveOfTables = 4;
// Muon's move falls with the width, and the spectral norm of its update does not.
constexpr double kLargeSpectralNorm = 0.5;

// An update is all but orthogonal to weights that it has not yet shaped. A tensor that starts at
// zero has the size 0.
double size_before(const v1::ParameterStats& row) {
  const double squares = std::pow(row.weight_rms(), 2) - std::pow(row.update_rms(), 2);
  constexpr double kRounding = 1e-6;
  if (std::abs(squares) <= kRounding * std::pow(row.weight_rms(), 2)) return 0;
  return std::sqrt(std::abs(squares));
}

}  // namespace

void UpdateRules::see(const v1::StepMetrics& metrics, std::span<const v1::ParameterStats> rows) {
  if (!first_step_) first_step_ = metrics.step();
  if (rows.empty()) return;
  std::map<std::string, std::vector<const v1::ParameterStats*>> by_group;
  std::vector<std::string> collapsed;
  for (const v1::ParameterStats& row : rows) {
    constexpr double kLeastSingularValue = 0.1;
    start_sizes_.try_emplace(row.name(), size_before(row));
    if (row.gradient_rms() <= 0 || row.effective_lr() <= 0) continue;
    by_group[row.route() == "muon" ? "muon" : "adamw"].push_back(&row);
    if (row.has_max_singular_value() && row.max_singular_value() < kLeastSingularValue)
      collapsed.push_back(row.name());
  }
  see_collapse(rows.front().step(), collapsed);
  const v1::Training& training = job_.training();
  for (const auto& [name, own] : by_group) {
    const double peak_factor =
        name == "muon" ? training.muon().lr() / metrics.lr_muon()
                       : training.adamw().lr() / adamw_divisor(training) / metrics.lr_adamw();
    see_group(name, peak_factor, own);
  }
  see_rates(rows.front().step());
}

void UpdateRules::see_collapse(std::int64_t step, std::vector<std::string> names) {
  std::erase_if(names, [&](const std::string& name) { return !collapsed_.insert(name).second; });
  if (names.empty()) return;
  findings_.add(
      "collapsed_update", names.front(), step,
      {fmt::format("the update of {} collapsed at step {}: the norm of its momentum is below "
                   "training.muon.eps ({}), so Newton-Schulz cannot bring it to full size",
                   first_few(names, 8), step, job_.training().muon().eps()),
       "training.muon.eps", "lower that, or scale the loss up"});
}

void UpdateRules::see_group(const std::string& name, double peak_factor,
                            const std::vector<const v1::ParameterStats*>& rows) {
  const std::int64_t step = rows.front()->step();
  std::vector<double> moves;
  std::vector<double> sizes;
  std::vector<double> rates;
  std::vector<double> gradients;
  for (const v1::ParameterStats* row : rows) {
    gradients.push_back(row->gradient_rms());
    const double start = start_sizes_.at(row->name());
    // The gains of norms start at 1, and would hide what happens to the matrices beside them.
    constexpr double kGain = 0.9;
    if (start == 0 || (name == "adamw" && start > kGain)) continue;
    moves.push_back(row->update_rms() / start);
    rates.push_back(row->effective_lr());
    sizes.push_back(row->weight_rms() / start);
  }
  if (const double eps = job_.training().adamw().eps();
      name == "adamw" && std::ranges::max(gradients) < eps / 10) {
    findings_.add("collapsed_update", "adamw", step,
                  {fmt::format("AdamW's updates collapsed at step {}: its largest gradients, of "
                               "{:.2g}, are far below training.adamw.eps ({})",
                               step, std::ranges::max(gradients), eps),
                   "training.adamw.eps", "lower that, or scale the loss up"});
  }
  if (moves.empty()) return;
  largest_at_peak_ = std::max(largest_at_peak_, median(moves) * peak_factor);
  if (Group& group = groups_[name]; median(moves) > group.largest_move)
    group = {median(moves), step, median(rates)};

  const v1::Training& training = job_.training();
  const double decay = name == "muon" ? training.muon().lr() * training.muon().weight_decay()
                                      : training.adamw().lr() * training.adamw().weight_decay();
  // Over a long run, a sound decay shrinks the weights too.
  constexpr double kLargeDecay = 0.02;
  constexpr double kShrunk = 0.5;
  if (decay <= kLargeDecay || median(sizes) >= kShrunk) return;
  const std::string key = fmt::format("training.{}.weight_decay", name);
  findings_.add("decay_too_high", name, step,
                {fmt::format("{} takes {:.0f}% of the weights at each step, and by step {} they "
                             "have shrunk to {:.2g} of their size",
                             key, 100 * decay, step, median(sizes)),
                 key, "lower it, since it is multiplied by the rate"});
}

bool UpdateRules::is_too_fast(const std::string& name, const Group& group) const {
  const v1::Training& training = job_.training();
  if (name == "adamw")
    return group.largest_move > (training.has_muon() ? kLargeMoveOfTables : kLargeMove);
  return group.largest_move > kLargeMove ||
         (!training.muon().hyperball() && group.effective_lr > kLargeSpectralNorm);
}

void UpdateRules::see_rates(std::int64_t step) {
  if (groups_.empty()) return;
  const std::optional<std::string> growth = losses_.growth();
  const bool has_large_logits = findings_.has("growing_logits");
  const std::string harm =
      growth.value_or(has_large_logits ? "its attention logits have grown" : "");
  for (const auto& [name, group] : groups_) {
    const bool does_harm = (growth && group.largest_move > kMoveIfLossGrows) ||
                           (has_large_logits && group.largest_move > kMoveIfLogitsGrow);
    const bool is_suspect = does_harm && faster_rate() == fmt::format("training.{}.lr", name);
    if (!is_too_fast(name, group) && !is_suspect) continue;
    findings_.add(
        "rate_too_high", name, group.step_of_largest,
        about_rate(
            name,
            fmt::format("step {} moved its weights by {:.2g} times their size at the start{}",
                        group.step_of_largest, group.largest_move,
                        harm.empty() ? "" : ", and " + harm),
            "high"));
  }

  constexpr std::int64_t kFewestSteps = 50;
  const std::int64_t steps = job_.training().steps();
  const std::int64_t before = first_step_.value_or(1) - 1;
  if (step - before < std::max(kFewestSteps, (steps - before) / 2) ||
      findings_.has("collapsed_update"))
    return;
  // The way that the weights would go if every step were the largest, and in one direction. A fork,
  // or a pretrained model, as a task's may be, need not go far.
  const double reach = largest_at_peak_ * static_cast<double>(steps);
  const bool starts_at_random =
      before == 0 && !job_.model().has_from() && !job_.model().has_entry();
  const auto [first, last] = losses_.ends();
  const bool learns = !(first - last < std::abs(first) / 20);
  if (starts_at_random ? reach > 1 : reach > 0.05 || learns) return;
  const std::string name = groups_.contains("muon") ? "muon" : "adamw";
  findings_.add(
      "rate_too_low", "", step,
      about_rate(name,
                 fmt::format("all {} steps can move the weights by no more than {:.2g} of "
                             "their size, and the loss has gone from {:.4g} to {:.4g}",
                             steps, reach, first, last),
                 "low"));
}

std::string UpdateRules::faster_rate() const {
  const auto fastest = std::ranges::max_element(
      groups_, {}, [](const auto& group) { return group.second.largest_move; });
  if (fastest != groups_.end()) return fmt::format("training.{}.lr", fastest->first);
  return job_.training().has_muon() ? "training.muon.lr" : "training.adamw.lr";
}

Findings::Text UpdateRules::about_rate(const std::string& group, const std::string& evidence,
                                       const char* direction) const {
  const std::string key = fmt::format("training.{}.lr", group);
  const double rate = group == "muon" ? job_.training().muon().lr() : job_.training().adamw().lr();
  const bool is_high = std::string_view(direction) == "high";
  return {fmt::format("{} ({:.3g}) is far too {}: {}", key, rate, direction, evidence), key,
          fmt::format("try {:.3g}, or sweep {} that", is_high ? rate / 10 : rate * 10,
                      is_high ? "below" : "above")};
}

}  // namespace muond
