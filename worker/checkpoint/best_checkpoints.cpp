#include "worker/checkpoint/best_checkpoints.h"

#include <algorithm>

#include "common/formats/checkpoint_folder.h"
#include "common/formats/metrics_file.h"

namespace muond {

BestCheckpoints::BestCheckpoints(RunFolder folder, int count)
    : folder_(std::move(folder)), count_(count) {
  for (const auto& [loss, step] : read()) losses_.insert(loss);
}

bool BestCheckpoints::admit(double val_loss) {
  const auto added = losses_.insert(val_loss);
  if (losses_.size() <= count_) return true;
  const auto worst = std::prev(losses_.end());
  const bool stays = added != worst;
  losses_.erase(worst);
  return stays;
}

std::set<std::int64_t> BestCheckpoints::steps() const {
  std::set<std::int64_t> steps;
  for (const auto& [loss, step] : read()) steps.insert(step);
  return steps;
}

std::vector<std::pair<double, std::int64_t>> BestCheckpoints::read() const {
  std::vector<std::pair<double, std::int64_t>> best;
  if (count_ == 0) return best;
  for (const std::int64_t step : checkpoint_steps(folder_.checkpoints())) {
    if (const auto loss = val_loss_at(folder_.metrics(), step)) best.emplace_back(*loss, step);
  }
  std::ranges::sort(best);
  best.resize(std::min(best.size(), count_));
  return best;
}

}  // namespace muond
