#include "server/runs/store/divergence.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <cmath>

#include "common/formats/experiment.h"
#include "common/formats/metrics_file.h"
#include "common/formats/run_words.h"
#include "server/runs/store/run_state.h"

namespace muond {
namespace {

// Several of the last losses are taken, so that a noisy batch decides nothing.
std::optional<std::string> describe_growth(const RunFolder& folder, std::int64_t step) {
  constexpr std::int64_t kRows = 5;
  const auto first = read_metrics(folder.metrics(), 0, 1);
  const auto last = read_metrics(folder.metrics(), std::max(step / 2, step - kRows), kRows);
  if (first.empty() || last.empty()) return std::nullopt;
  const double start = first.front().loss();
  const auto is_high = [&](const v1::StepMetrics& row) {
    return !row.has_loss() || row.loss() - start > std::abs(start) / 4;
  };
  if (last.size() < 3 || !std::ranges::all_of(last, is_high)) return std::nullopt;
  return fmt::format("{}its loss went from {:.4g} to {:.4g}", kDivergedWarning, start,
                     last.back().has_loss() ? last.back().loss() : NAN);
}

// A failed run's record may end before its last steps.
std::int64_t skipped_steps(const v1::Run& run, const RunFolder& folder) {
  std::int64_t skipped = run.skipped_steps();
  scan_rows<v1::StepMetrics>(folder.metrics(), run.step(), [&](const v1::StepMetrics& row) {
    skipped = row.skipped_steps();
    return true;
  });
  return skipped;
}

}  // namespace

void judge_divergence(v1::Run& run, const RunFolder& folder) {
  try {
    if (run.state() == v1::Run::failed)
      run.set_diverged(skipped_steps(run, folder) >= kMostSkipsInARow);
    if (run.state() != v1::Run::succeeded) return;
    const std::optional<std::string> growth = describe_growth(folder, run.step());
    run.set_diverged(growth || (!run.has_loss() && run.job().has_data()));
    if (growth) add_warning(run, *growth);
  } catch (const std::runtime_error& error) {
    spdlog::warn("run {} has ended, and its metrics cannot be read: {}", run.id(), error.what());
  }
}

}  // namespace muond
