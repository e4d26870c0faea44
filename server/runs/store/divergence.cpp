#include "server/runs/store/divergence.h"

#include <spdlog/spdlog.h>

#include "common/formats/experiment.h"
#include "common/formats/metrics_file.h"
#include "common/formats/run_words.h"
#include "common/judging/diagnosis.h"
#include "server/runs/store/run_state.h"

namespace muond {
namespace {

std::optional<std::string> describe_growth(const v1::Run& run, const RunFolder& folder) {
  constexpr std::int64_t kRows = 5;
  Diagnosis diagnosis(run.job());
  for (const auto& row : read_metrics(folder.metrics(), 0, 1)) diagnosis.see(row);
  for (const auto& row : read_metrics(folder.metrics(), run.step() - kRows, kRows))
    diagnosis.see(row);
  return diagnosis.growth();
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
    const std::optional<std::string> growth = describe_growth(run, folder);
    run.set_diverged(growth || (!run.has_loss() && run.job().has_data()));
    if (growth) add_warning(run, std::string(kDivergedWarning) + *growth);
  } catch (const std::runtime_error& error) {
    spdlog::warn("run {} has ended, and its metrics cannot be read: {}", run.id(), error.what());
  }
}

}  // namespace muond
