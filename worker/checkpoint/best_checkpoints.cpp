#include "worker/checkpoint/best_checkpoints.h"

#include <algorithm>

#include "common/formats/checkpoint_folder.h"
#include "core/base/error.h"

namespace muond {

BestCheckpoints::BestCheckpoints(RunFolder folder, Goal goal, int count)
    : folder_(std::move(folder)), goal_(std::move(goal)), count_(count) {
  for (const auto& [cost, step] : read()) costs_.insert(cost);
}

bool BestCheckpoints::admit(const v1::StepMetrics& row) {
  const std::optional<double> score = goal_.score(row);
  if (!score) return false;
  const auto added = costs_.insert(goal_.cost(*score));
  if (costs_.size() <= count_) return true;
  const auto worst = std::prev(costs_.end());
  const bool stays = added != worst;
  costs_.erase(worst);
  return stays;
}

std::set<std::int64_t> BestCheckpoints::steps() const {
  std::set<std::int64_t> steps;
  for (const auto& [cost, step] : read()) steps.insert(step);
  return steps;
}

std::optional<double> BestCheckpoints::score_of(std::int64_t step) const {
  try {
    return goal_.score(read_manifest(checkpoint_path(folder_.checkpoints(), step)), folder_);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kDamaged) throw;
    return std::nullopt;
  }
}

std::vector<std::pair<double, std::int64_t>> BestCheckpoints::read() const {
  std::vector<std::pair<double, std::int64_t>> best;
  if (count_ == 0) return best;
  for (const std::int64_t step : checkpoint_steps(folder_.checkpoints())) {
    if (const auto score = score_of(step)) best.emplace_back(goal_.cost(*score), step);
  }
  std::ranges::sort(best);
  best.resize(std::min(best.size(), count_));
  return best;
}

}  // namespace muond
