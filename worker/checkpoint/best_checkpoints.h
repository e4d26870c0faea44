#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <vector>

#include "common/formats/run_folder.h"

namespace muond {

// The checkpoints with the lowest validation loss. The losses come from the run's metrics, so a
// step that was evaluated only after its save counts too. Of equal losses the earlier step wins.
class BestCheckpoints {
 public:
  // Keeps `count` of them, which may be 0.
  BestCheckpoints(RunFolder folder, int count);

  // Whether a step with this loss is among the best. If it is, the caller must save it.
  [[nodiscard]] bool admit(double val_loss);

  // The steps of the best checkpoints on the disk now. Thread-safe.
  [[nodiscard]] std::set<std::int64_t> steps() const;

 private:
  [[nodiscard]] std::optional<double> score_of(std::int64_t step) const;
  // Each one's loss and step, the best first.
  [[nodiscard]] std::vector<std::pair<double, std::int64_t>> read() const;

  RunFolder folder_;
  std::size_t count_;
  std::multiset<double> losses_;
};

}  // namespace muond
