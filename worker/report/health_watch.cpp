#include "worker/report/health_watch.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/base/wording.h"

namespace muond {
namespace {

constexpr std::size_t kLossWindow = 50;
constexpr std::size_t kFewestLosses = 20;
constexpr double kLargeLogit = 100;
constexpr int kSlowStepsInARow = 20;
constexpr std::int64_t kLeastLagMicroseconds = 20'000;

template <typename Numbers>
auto median(Numbers numbers) {
  const auto middle = numbers.begin() + (std::ssize(numbers) - 1) / 2;
  std::ranges::nth_element(numbers, middle);
  return *middle;
}

}  // namespace

std::vector<Warning> HealthWatch::check(const Engine::Step& step) {
  const v1::StepMetrics& row = step.metrics;
  std::vector<Warning> warnings;
  if (!step.non_finite.empty()) {
    warnings.push_back({"skip " + step.non_finite.front(),
                        fmt::format("skipped step {}: the gradient of {} was not finite",
                                    row.step(), first_few(step.non_finite, 3))});
  }
  std::vector<std::string> collapsed = step.collapsed;
  std::erase_if(collapsed,
                [&](const std::string& name) { return !collapsed_.insert(name).second; });
  if (!collapsed.empty()) {
    warnings.push_back(
        {"collapse " + collapsed.front(),
         fmt::format("the update of {} collapsed at step {}: the norm of its momentum is below "
                     "training.muon.eps ({}), so Newton-Schulz cannot bring it to full size",
                     first_few(collapsed, 8), row.step(), job_.training().muon().eps())});
  }
  if (row.max_attention_logit() > kLargeLogit && !job_.training().muon().has_qk_clip()) {
    warnings.push_back(
        {fmt::format("logit {}", std::floor(std::log10(row.max_attention_logit()))),
         fmt::format(
             "the largest attention logit has grown to {:.0f} at step {}, which often comes "
             "before a loss spike; weight decay or training.muon.qk_clip holds it down",
             row.max_attention_logit(), row.step())});
  }
  if (row.has_loss()) check_loss(row, warnings);
  check_ranks(step, warnings);
  return warnings;
}

void HealthWatch::check_loss(const v1::StepMetrics& row, std::vector<Warning>& warnings) {
  if (losses_.size() >= kFewestLosses) {
    const double usual = median(losses_);
    std::deque<double> deviations = losses_;
    for (double& loss : deviations) loss = std::abs(loss - usual);
    if (row.loss() - usual > std::max(10 * median(deviations), 0.25 * std::abs(usual))) {
      warnings.push_back({fmt::format("spike {}", row.step()),
                          fmt::format("the loss spiked to {:.4g} at step {}, from about {:.4g}",
                                      row.loss(), row.step(), usual)});
      losses_.clear();
    }
  }
  losses_.push_back(row.loss());
  if (losses_.size() > kLossWindow) losses_.pop_front();
}

void HealthWatch::check_ranks(const Engine::Step& step, std::vector<Warning>& warnings) {
  std::vector<std::int64_t> busy = step.pass_microseconds;
  const auto slowest = static_cast<std::size_t>(std::ranges::max_element(busy) - busy.begin());
  const std::int64_t longest = busy[slowest];
  std::erase(busy, 0);
  if (busy.size() < 2) return;
  const std::int64_t usual = median(busy);
  const bool lags = longest - usual > std::max(usual / 2, kLeastLagMicroseconds);
  if (!lags || std::exchange(slowest_rank_, slowest) != slowest) slow_steps_ = 0;
  if (!lags || ++slow_steps_ != kSlowStepsInARow) return;
  warnings.push_back(
      {fmt::format("slow {}", slowest),
       fmt::format(
           "rank {} is slow: for {} steps it has taken about {} ms per micro-batch against the "
           "others' {} ms, and they wait for it",
           slowest, kSlowStepsInARow, longest / 1000, usual / 1000)});
}

}  // namespace muond
