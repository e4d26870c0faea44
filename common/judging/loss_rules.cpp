#include "common/judging/loss_rules.h"

#include <fmt/format.h>

#include <cmath>

namespace muond {
namespace {

constexpr std::size_t kLossWindow = 50;
constexpr std::size_t kFewestLosses = 20;
constexpr std::size_t kLossesAtAnEnd = 5;

// The first batch may have been an easy one. Noise is judged by ratios, as it grows with the loss.
bool is_within_noise(double first, const std::deque<double>& losses) {
  if (losses.size() < 2 || first <= 0 || std::ranges::min(losses) <= 0) return false;
  std::vector<double> changes;
  for (std::size_t place = 1; place < losses.size(); ++place)
    changes.push_back(std::abs(std::log(losses[place] / losses[place - 1])));
  const auto count = std::min<std::ptrdiff_t>(kLossesAtAnEnd, std::ssize(losses));
  const double usual = median(std::vector(losses.end() - count, losses.end()));
  constexpr double kBeyondAnyNoise = 10;
  return std::log(usual / first) < std::min(3 * median(changes), std::log(kBeyondAnyNoise));
}

}  // namespace

void LossRules::see(const v1::StepMetrics& row) {
  if (std::exchange(step_, row.step()) + 1 != row.step()) losses_.clear();
  has_loss_ = row.has_loss();
  if (row.has_loss()) {
    if (first_losses_.size() < kLossesAtAnEnd) first_losses_.push_back(row.loss());
    see_spike(row);
    losses_.push_back(row.loss());
    if (losses_.size() > kLossWindow) losses_.pop_front();
  }
  if (!first_losses_.empty()) {
    const double start = first_losses_.front();
    high_rows_ = !row.has_loss() || row.loss() - start > std::abs(start) / 4 ? high_rows_ + 1 : 0;
  }
  if (row.has_max_attention_logit()) see_logits(row);
  if (is_evaluated(row) && !losses_.empty()) see_evaluation(row);
  see_times(row);
}

std::optional<std::string> LossRules::growth() const {
  constexpr std::int64_t kFewestRows = 3;
  // Several losses are taken, so that a noisy batch decides nothing.
  if (high_rows_ < std::clamp<std::int64_t>(step_ - step_ / 2, kFewestRows, kLossesAtAnEnd))
    return std::nullopt;
  const double first = first_losses_.front();
  if (!has_loss_) return fmt::format("its loss was {:.4g}, and is no longer finite", first);
  if (is_within_noise(first, losses_)) return std::nullopt;
  return fmt::format("its loss went from {:.4g} to {:.4g}", first, losses_.back());
}

std::pair<double, double> LossRules::ends() const {
  if (losses_.empty()) return {NAN, NAN};
  const auto count = std::min<std::ptrdiff_t>(kFewestLosses, std::ssize(losses_));
  return {median(first_losses_), median(std::vector(losses_.end() - count, losses_.end()))};
}

void LossRules::see_spike(const v1::StepMetrics& row) {
  if (losses_.size() < kFewestLosses) return;
  const double usual = median(losses_);
  std::deque<double> deviations = losses_;
  for (double& loss : deviations) loss = std::abs(loss - usual);
  // A loss near 0 has large relative swings that mean nothing.
  const double least_rise = std::max(
      {10 * median(deviations), std::abs(usual) / 4, std::abs(first_losses_.front()) / 20});
  if (row.loss() - usual <= least_rise) return;
  // The steps that recover from a spike are a part of it.
  const std::int64_t before = std::exchange(last_spike_, row.step());
  if (before > 0 && row.step() - before <= static_cast<std::int64_t>(kFewestLosses)) return;
  findings_.add("spike", std::to_string(row.step()), row.step(),
                {fmt::format("the loss spiked to {:.4g} at step {}, from about {:.4g}", row.loss(),
                             row.step(), usual),
                 "data.skip_steps",
                 fmt::format("`muonctl explain --step {0}` shows its samples, and a fork with "
                             "data.skip_steps=[[{0},{0}]] goes on without them",
                             row.step())});
}

void LossRules::see_logits(const v1::StepMetrics& row) {
  constexpr double kLargeLogit = 100;
  const double logit = row.max_attention_logit();
  const double first = first_logit_.value_or(logit);
  first_logit_ = first;
  // Some pretrained models come with logits in the thousands.
  const double limit = job_.model().has_from() ? std::max(kLargeLogit, 3 * first) : kLargeLogit;
  if (logit <= limit || job_.training().muon().has_qk_clip()) return;
  const bool can_clip = job_.training().has_muon() && !job_.model().has_lora();
  findings_.add(
      "growing_logits", "", row.step(),
      {fmt::format("the largest attention logit has grown to {:.0f} at step {}, which often comes "
                   "before a loss spike",
                   logit, row.step()),
       can_clip ? "training.muon.qk_clip" : "training.adamw.weight_decay",
       can_clip ? "training.muon.qk_clip=100, or more weight decay, holds it down"
                : "more weight decay, or a lower rate, holds it down"});
}

void LossRules::see_evaluation(const v1::StepMetrics& row) {
  const std::optional<double> score = goal_.score(row);
  if (!score) return;
  goal_.advance(best_, row);
  if (!best_) return;
  const double first = first_score_.value_or(*score);
  first_score_ = first;
  const double loss = ends().second;
  if (best_->step() == row.step()) loss_at_best_ = loss;
  const double margin = std::max(std::abs(best_->score()) / 10, std::abs(first) / 20);
  const bool is_worse = goal_.cost(*score) - cost_of(*best_) > margin;
  worse_evaluations_ = is_worse ? worse_evaluations_ + 1 : 0;
  if (worse_evaluations_ < 2 || loss_at_best_ - loss < std::abs(loss_at_best_) / 5) return;
  const bool keeps_best = job_.checkpoint().keep_best() > 0;
  findings_.add(
      "overfitting", "", row.step(),
      {fmt::format("the model overfits: {} went from {:.4g} at step {} to {:.4g} at step {}, while "
                   "the training loss fell from {:.4g} to {:.4g}",
                   goal_.metric(), best_->score(), best_->step(), *score, row.step(), loss_at_best_,
                   loss),
       "training.stop_after_evaluations",
       fmt::format("give more data, or end in time with training.stop_after_evaluations; {}",
                   keeps_best ? "`--best` takes the best step"
                              : "checkpoint.keep_best keeps the best step")});
}

void LossRules::see_times(const v1::StepMetrics& row) {
  constexpr int kStepsInARow = 20;
  constexpr double kLeastWaitMs = 10;
  const bool starves = row.data_ms() > std::max(row.step_ms() / 2, kLeastWaitMs);
  // One quick step does not start the count again.
  starved_steps_ = std::max(0, starved_steps_ + (starves ? 1 : -1));
  if (starved_steps_ != kStepsInARow) return;
  const bool is_task = job_.model().has_entry();
  findings_.add("slow_data", "", row.step(),
                {fmt::format("the step waits for its data: loading took {:.0f} of its {:.0f} ms at "
                             "step {}, and over half in the steps before",
                             row.data_ms(), row.step_ms(), row.step()),
                 is_task ? "data.workers" : "data.train",
                 is_task ? "more data.workers load a data set ahead, and a resume may set them; a "
                           "stream has to do that itself"
                         : "put the files of data.train on a faster disk"});
}

}  // namespace muond
