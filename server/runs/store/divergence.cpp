#include "server/runs/store/divergence.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "common/formats/experiment.h"
#include "common/formats/metrics_file.h"

namespace muond {

std::optional<std::string> divergence_of(const RunFolder& folder, std::int64_t step) {
  constexpr std::int64_t kRows = 5;
  std::vector<v1::StepMetrics> first;
  std::vector<v1::StepMetrics> last;
  try {
    first = read_metrics(folder.metrics(), 0, 1);
    last = read_metrics(folder.metrics(), std::max(step / 2, step - kRows), kRows);
  } catch (const std::runtime_error&) {
    return std::nullopt;  // A run's end does not wait for a warning.
  }
  if (first.empty() || last.empty()) return std::nullopt;
  const double start = first.front().loss();
  const auto is_high = [&](const v1::StepMetrics& row) {
    return !row.has_loss() || row.loss() - start > std::abs(start) / 4;
  };
  if (last.size() < 3 || !std::ranges::all_of(last, is_high)) return std::nullopt;
  return fmt::format("{}: its loss went from {:.4g} to {:.4g}", kDiverged, start,
                     last.back().has_loss() ? last.back().loss() : NAN);
}

}  // namespace muond
