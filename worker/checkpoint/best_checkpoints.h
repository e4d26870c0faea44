#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <vector>

#include "common/judging/goal.h"

namespace muond {

// The checkpoints that are best by the job's `training.best`. Of equal scores the earlier step
// wins.
class BestCheckpoints {
 public:
  // Keeps `count` of them, which may be 0.
  BestCheckpoints(RunFolder folder, Goal goal, int count);

  // Whether that step is among the best. If it is, the caller must save it.
  [[nodiscard]] bool admit(const v1::StepMetrics& row);

  // The steps of the best checkpoints on the disk now. Thread-safe.
  [[nodiscard]] std::set<std::int64_t> steps() const;

 private:
  [[nodiscard]] std::optional<double> score_of(std::int64_t step) const;
  // Each one's cost and step, the best first.
  [[nodiscard]] std::vector<std::pair<double, std::int64_t>> read() const;

  RunFolder folder_;
  Goal goal_;
  std::size_t count_;
  std::multiset<double> costs_;
};

}  // namespace muond
