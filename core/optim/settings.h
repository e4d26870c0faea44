#pragma once

#include "muond/settings.h"

// Values that are derived from the settings.
namespace muond {

// The factor on the orthogonalized update of a `rows` x `cols` matrix.
[[nodiscard]] double update_scale(const MuonSettings& muon, std::int64_t rows, std::int64_t cols);

// The momentum of a parameter's `update`th update, counted from 1. A warm-up ends at `momentum`.
[[nodiscard]] double momentum_at(const MuonSettings& muon, double momentum, std::int64_t update);

}  // namespace muond
