#include "muond/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/base/require.h"
#include "core/optim/checks.h"

namespace muond {
namespace {

// From the peak at `progress` 0 to the final rate at 1.
double decayed(const LrSchedule& s, LrSchedule::Decay shape, double progress) {
  const double x = std::clamp(progress, 0.0, 1.0);
  if (x == 0) return s.peak_lr;
  switch (shape) {
    case LrSchedule::Decay::kInverseLinear:
      return x == 1 ? s.final_lr : 1 / (x / s.final_lr + (1 - x) / s.peak_lr);
    case LrSchedule::Decay::kLinear:
      return std::lerp(s.peak_lr, s.final_lr, x);
    case LrSchedule::Decay::kCosine:
      break;
  }
  return s.final_lr + (s.peak_lr - s.final_lr) * (1 + std::cos(std::numbers::pi * x)) / 2;
}

double exponential(const LrSchedule& s, double elapsed, double span) {
  if (s.peak_lr == 0) return s.final_lr;
  auto period = static_cast<double>(s.decay_steps);
  // DeePMD-kit's rule for a period so long that the rate would never drop.
  if (!s.decay_rate && period >= span) {
    period = std::floor(span / 10) > 100 ? 100 : std::floor(span / 100) + 1;
  }
  const double rate =
      s.decay_rate.value_or(std::pow(std::max(s.final_lr, 1e-10) / s.peak_lr, period / span));
  const double drops = s.smooth ? elapsed / period : std::floor(elapsed / period);
  return std::max(s.final_lr, s.peak_lr * std::pow(rate, drops));
}

double without_ramp(const LrSchedule& s, std::int64_t step) {
  using Type = LrSchedule::Type;
  const auto now = static_cast<double>(step - 1 + s.count_from);
  const auto warmup = static_cast<double>(s.warmup_steps);
  if (now < warmup) {
    return s.peak_lr * (s.warmup_start_factor + (1 - s.warmup_start_factor) * now / warmup);
  }
  const double elapsed = now - warmup;
  const auto total = static_cast<double>(s.total_steps);
  const double span = std::max(1.0, total - warmup);
  switch (s.type) {
    case Type::kCosine:
      return decayed(s, LrSchedule::Decay::kCosine, elapsed / span);
    case Type::kLinear:
      return decayed(s, LrSchedule::Decay::kLinear, elapsed / span);
    case Type::kExp:
      return exponential(s, elapsed, span);
    case Type::kWsd: {
      const double phase = std::clamp(std::floor(s.decay_phase_ratio * total), 1.0, span);
      return decayed(s, s.decay_type, (elapsed - (span - phase)) / phase);
    }
    case Type::kConstant:
      break;
  }
  return s.peak_lr;
}

}  // namespace

double LrSchedule::at(std::int64_t step) const {
  check_schedule(*this);
  require(step >= 1, "a schedule's steps count from 1");
  const double rate = without_ramp(*this, step);
  const std::int64_t along = step - ramp.after_step;
  if (along < 0 || along >= ramp.steps) return rate;
  return std::lerp(ramp.from_lr, rate,
                   static_cast<double>(along) / static_cast<double>(ramp.steps));
}

}  // namespace muond
