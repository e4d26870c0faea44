#include "worker/checkpoint/best_checkpoints.h"

#include <algorithm>

#include "common/formats/checkpoint_folder.h"
#include "common/formats/metrics_file.h"
#include "core/base/error.h"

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

std::optional<double> BestCheckpoints::score_of(std::int64_t step) const {
  try {
    const v1::Manifest manifest = read_manifest(checkpoint_path(folder_.checkpoints(), step));
    if (manifest.has_val_loss()) return manifest.val_loss();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kDamaged) throw;
    return std::nullopt;
  }
  // It is of an earlier release, or a pause put its evaluation off until after the save.
  return val_loss_at(folder_.metrics(), step);
}

std::vector<std::pair<double, std::int64_t>> BestCheckpoints::read() const {
  std::vector<std::pair<double, std::int64_t>> best;
  if (count_ == 0) return best;
  for (const std::int64_t step : checkpoint_steps(folder_.checkpoints())) {
    if (const auto loss = score_of(step)) best.emplace_back(*loss, step);
  }
  std::ranges::sort(best);
  best.resize(std::min(best.size(), count_));
  return best;
}

}  // namespace muond
