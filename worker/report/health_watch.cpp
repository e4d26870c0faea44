#include "worker/report/health_watch.h"

#include <fmt/format.h>

#include <algorithm>

namespace muond {
namespace {

constexpr int kSlowStepsInARow = 20;
constexpr std::int64_t kLeastLagMicroseconds = 20'000;

}  // namespace

void HealthWatch::go_on_from(const RunFolder& folder, std::int64_t step) {
  // A long run has too many rows to read at each restart.
  constexpr std::int64_t kRowsAtEachEnd = 256;
  std::int64_t seen = 0;
  diagnosis_.read(folder, step, [&](std::int64_t row) {
    return ++seen <= kRowsAtEachEnd || row > step - kRowsAtEachEnd;
  });
  told_ = diagnosis_.findings().size();
}

std::vector<Warning> HealthWatch::check(const Engine::Step& step) {
  diagnosis_.see(step.metrics, step.parameters, {step.non_finite, step.collapsed});
  std::vector<Warning> warnings;
  for (; told_ < diagnosis_.findings().size(); ++told_) {
    const Finding& finding = diagnosis_.findings()[told_];
    warnings.push_back({finding.evidence(), finding.evidence() + "; " + finding.advice()});
  }
  check_ranks(step, warnings);
  return warnings;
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
