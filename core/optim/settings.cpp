#include "core/optim/settings.h"

#include <algorithm>
#include <cmath>

namespace muond {

double update_scale(const MuonSettings& muon, std::int64_t rows, std::int64_t cols) {
  // Hyperball divides the update by its norm, which would undo any scale.
  if (muon.hyperball) return 1;
  const auto r = static_cast<double>(rows);
  const auto c = static_cast<double>(cols);
  switch (muon.scale_rule) {
    case ScaleRule::kOriginal:
      return std::sqrt(std::max(1.0, r / c));
    case ScaleRule::kMatchRmsAdamw:
      return muon.rms_coefficient * std::sqrt(std::max(r, c));
    case ScaleRule::kSpectralUnclamped:
      return std::sqrt(r / c);
    case ScaleRule::kNone:
      break;
  }
  return 1;
}

double momentum_at(const MuonSettings& muon, double momentum, std::int64_t update) {
  if (!muon.momentum_warmup || update > muon.momentum_warmup->steps) return momentum;
  const auto [from, steps] = *muon.momentum_warmup;
  return std::lerp(from, momentum, static_cast<double>(update - 1) / static_cast<double>(steps));
}

}  // namespace muond
