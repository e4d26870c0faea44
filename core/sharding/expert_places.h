#pragma once

#include <algorithm>
#include <vector>

namespace muond {

// Where a mixture's experts lie. Neighbouring ranks form groups, and the rank at each place of a
// group holds a range of every layer's experts. A range may be empty.
class ExpertPlaces {
 public:
  ExpertPlaces() = default;
  // `experts` has each parameter's expert, or -1; or is empty. A group has the most ranks up to
  // `most_ranks` that divide the world, since a run may go on without a lost host.
  ExpertPlaces(std::vector<int> experts, int most_ranks, int world_size)
      : experts_(std::move(experts)),
        count_(experts_.empty() ? 0 : std::ranges::max(experts_) + 1),
        group_ranks_(count_ > 0 ? most_ranks : 1) {
    while (world_size % group_ranks_ != 0) --group_ranks_;
  }

  // Of a layer.
  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] int group_ranks() const { return group_ranks_; }
  [[nodiscard]] int expert_of(int parameter) const { return count_ > 0 ? experts_[parameter] : -1; }
  // The place may be the one after the last.
  [[nodiscard]] int first_at(int place) const {
    return (place * count_ + group_ranks_ - 1) / group_ranks_;
  }
  // It is -1 for a parameter that all ranks hold.
  [[nodiscard]] int place_of(int parameter) const {
    const int expert = group_ranks_ > 1 ? expert_of(parameter) : -1;
    return expert < 0 ? -1 : expert * group_ranks_ / count_;
  }
  [[nodiscard]] bool holds(int rank, int parameter) const {
    return place_of(parameter) < 0 || place_of(parameter) == rank % group_ranks_;
  }

 private:
  std::vector<int> experts_;
  int count_ = 0;
  int group_ranks_ = 1;
};

}  // namespace muond
