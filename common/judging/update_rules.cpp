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

void UpdateRules::see(const v1::StepMetrics& metrics, std::span<const v1::ParameterStats> rows,
                      std::vector<std::string> collapsed) {
  if (!first_step_) first_step_ = metrics.step();
  clip_factor_ = metrics.has_grad_norm() ? metrics.clip_factor() : 1;
  see_collapse(metrics.step(), std::exchange(collapsed, {}));
  if (rows.empty()) return;
  std::map<std::string, std::vector<const v1::ParameterStats*>> by_group;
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
  see_high_rates(metrics.step());
  see_low_rates(metrics.step());
}

void UpdateRules::see_collapse(std::int64_t step, std::vector<std::string> names) {
  std::erase_if(names, [&](const std::string& name) { return !collapsed_.insert(name).second; });
  if (names.empty()) return;
  findings_.add(
      "collapsed_update", names.front(), step,
      about_collapse(
          fmt::format("the update of {} collapsed at step {}: the norm of its momentum is below "
                      "training.muon.eps ({}), so Newton-Schulz cannot bring it to full size",
                      first_few(names, 8), step, job_.training().muon().eps()),
          "training.muon.eps"));
}

Findings::Text UpdateRules::about_collapse(const std::string& evidence, const char* key) const {
  constexpr double kHardClip = 1e-3;
  if (clip_factor_ > kHardClip) return {evidence, key, "lower that, or scale the loss up"};
  return {fmt::format("{}; clipping has scaled the gradient by {:.2g}", evidence, clip_factor_),
          "training.max_grad_norm", "raise training.max_grad_norm"};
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
    rates.push_back(row->effective_lr());
    const double start = start_sizes_.at(row->name());
    // The gains of norms start at 1, and would hide what happens to the matrices beside them.
    constexpr double kGain = 0.9;
    if (start == 0 || (name == "adamw" && start > kGain)) continue;
    moves.push_back(row->update_rms() / start);
    sizes.push_back(row->weight_rms() / start);
  }
  if (const double eps = job_.training().adamw().eps();
      name == "adamw" && std::ranges::max(gradients) < eps / 10) {
    findings_.add("collapsed_update", "adamw", step,
                  about_collapse(
                      fmt::format("AdamW's updates collapsed at step {}: its largest gradients, of "
                                  "{:.2g}, are far below training.adamw.eps ({})",
                                  step, std::ranges::max(gradients), eps),
                      "training.adamw.eps"));
  }
  // A step that dwarfs the weights hides their size at the start, so the rate counts by itself.
  Group& group = groups_[name];
  group.effective_lr = std::max(group.effective_lr, median(rates));
  group.lr_at_peak = std::max(group.lr_at_peak, median(rates) * peak_factor);
  if (moves.empty()) return;
  group.move_at_peak = std::max(group.move_at_peak, median(moves) * peak_factor);
  if (median(moves) > group.largest_move) {
    group.largest_move = median(moves);
    group.step_of_largest = step;
  }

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
    return group.largest_move > (training.has_muon() ? kLargeMoveOfTables : kLargeMove) ||
           (group.largest_move == 0 && group.effective_lr > kLargeMove);
  return group.largest_move > kLargeMove ||
         (!training.muon().hyperball() && group.effective_lr > kLargeSpectralNorm);
}

void UpdateRules::see_high_rates(std::int64_t step) {
  // The first few losses tell too little of their own noise.
  constexpr std::int64_t kFewestSteps = 8;
  const bool has_enough =
      step - first_step_.value_or(1) + 1 >= kFewestSteps || step == job_.training().steps();
  const std::optional<std::string> growth = has_enough ? losses_.growth() : std::nullopt;
  const bool has_large_logits = findings_.has("growing_logits");
  const std::string harm =
      growth.value_or(has_large_logits ? "its attention logits have grown" : "");
  for (const auto& [name, group] : groups_) {
    const bool does_harm = (growth && group.largest_move > kMoveIfLossGrows) ||
                           (has_large_logits && group.largest_move > kMoveIfLogitsGrow);
    const bool is_suspect = does_harm && faster_rate() == fmt::format("training.{}.lr", name);
    if (!is_too_fast(name, group) && !is_suspect) continue;
    const bool has_move = group.largest_move > 0;
    const std::string size =
        has_move ? fmt::format("step {} moved its weights by {:.2g} times their size at the start",
                               group.step_of_largest, group.largest_move)
                 : fmt::format("by step {} its updates dwarf the weights", step);
    // About the largest effective rate that is ever sound.
    const double excess = group.lr_at_peak / (name == "muon" ? 0.05 : 0.01);
    findings_.add("rate_too_high", name, has_move ? group.step_of_largest : step,
                  about_rate(name, harm.empty() ? size : fmt::format("{}, and {}", size, harm),
                             std::pow(10, -std::max(1.0, std::ceil(std::log10(excess))))));
  }
}

void UpdateRules::see_low_rates(std::int64_t step) {
  constexpr std::int64_t kFewestSteps = 50;
  const std::int64_t steps = job_.training().steps();
  const std::int64_t before = first_step_.value_or(1) - 1;
  if (groups_.empty() || step - before < std::max(kFewestSteps, (steps - before) / 2) ||
      findings_.has("collapsed_update") || findings_.has("rate_too_high"))
    return;
  // The way that the weights would go if every step were the largest, and in one direction.
  const auto reach_of = [&](const auto& named) {
    return named.second.move_at_peak * static_cast<double>(steps);
  };
  const double farthest = reach_of(*std::ranges::max_element(groups_, {}, reach_of));
  // A fork, or a pretrained model, as a task's may be, need not go far.
  const bool starts_at_random =
      before == 0 && !job_.model().has_from() && !job_.model().has_entry();
  const auto [first, last] = losses_.ends();
  const bool learns = !(first - last < std::abs(first) / 20);
  const bool all_are_slow = starts_at_random ? farthest <= 1 : farthest <= 0.05 && !learns;
  for (const auto& named : groups_) {
    const double reach = reach_of(named);
    if (reach == 0 || !(all_are_slow || (starts_at_random && reach < 0.1))) continue;
    const double wanted = starts_at_random ? 1 : 0.05;
    findings_.add(
        "rate_too_low", named.first, step,
        about_rate(named.first,
                   fmt::format("all {} steps can move its weights by no more than {:.2g} of "
                               "their size, and the loss has gone from {:.4g} to {:.4g}",
                               steps, reach, first, last),
                   std::pow(10, std::max(1.0, std::ceil(std::log10(wanted / reach))))));
  }
}

std::string UpdateRules::faster_rate() const {
  const auto fastest = std::ranges::max_element(groups_, {}, [&](const auto& named) {
    return std::pair(is_too_fast(named.first, named.second), named.second.largest_move);
  });
  if (fastest != groups_.end()) return fmt::format("training.{}.lr", fastest->first);
  return job_.training().has_muon() ? "training.muon.lr" : "training.adamw.lr";
}

Findings::Text UpdateRules::about_rate(const std::string& group, const std::string& evidence,
                                       double factor) const {
  const std::string key = fmt::format("training.{}.lr", group);
  const double rate = group == "muon" ? job_.training().muon().lr() : job_.training().adamw().lr();
  const bool is_high = factor < 1;
  return {
      fmt::format("{} ({:.3g}) is far too {}: {}", key, rate, is_high ? "high" : "low", evidence),
      key, fmt::format("try {:.3g}, or sweep {} that", rate * factor, is_high ? "below" : "above")};
}

}  // namespace muond
