#pragma once

#include <optional>
#include <vector>

#include "core/sharding/hosts.h"

// A step's gradient is the sum of its lanes over a binary tree that depends on their count alone.
// The leaves are the lanes, from the left of a full tree. A node is its left half plus its right
// half, and a node with one child is that child. Where a node is added moves no bit.
namespace muond {

struct LaneRange {
  int first = 0;
  int end = 0;
};

// Whether two nodes are the children of one.
[[nodiscard]] bool are_halves(LaneRange left, LaneRange right, int lanes);

// The fewest nodes that make up a range, from the left.
[[nodiscard]] std::vector<LaneRange> nodes_of(LaneRange range, int lanes);

// The ranks that run a range of consecutive lanes together, taking them in turn, and keep its
// partial sums among them until the step's last round.
enum class SumScope : std::uint8_t { kRank, kHost, kAll };

struct RankRange {
  int first = 0;
  int end = 0;
};

// Who runs which lane, and which sums travel when. In a round each rank runs at most one lane. Its
// sums then go to its host's gateways, and the gateways' to the rows' owners.
class LaneSchedule {
 public:
  // The `group` ranks that share a mixture's experts always take lanes in turn. An expert's holder
  // gets the gradients of all of them, and would otherwise keep a partial sum for each.
  LaneSchedule(int lanes, Hosts hosts, SumScope scope, int group = 1);

  [[nodiscard]] int lanes() const { return lanes_; }
  [[nodiscard]] int rounds() const { return count_of(0); }
  // A rank runs its lanes in the first rounds, and rank 0 starts with lane 0.
  [[nodiscard]] int count_of(int rank) const { return first_of(rank + 1) - first_of(rank); }
  [[nodiscard]] std::optional<int> lane_of(int rank, int round) const;

  // Who keeps the sums of a tensor whose holders each have the gradients of `width` ranks.
  [[nodiscard]] SumScope keeper(int width = 1) const;
  // The nodes of these ranks' lanes that leave after a round: that round's, or if they are `kept`,
  // all after the last.
  [[nodiscard]] std::vector<LaneRange> leaving(RankRange ranks, int round, bool kept) const;
  // The most nodes that these ranks' lanes make after any round.
  [[nodiscard]] int most_kept(RankRange ranks) const;

 private:
  // The lanes of the ranks before this one.
  [[nodiscard]] int first_of(int rank) const;
  // The ranks with which this one takes turns.
  [[nodiscard]] RankRange turn_takers(int rank) const;
  // Of the lanes that these ranks run from one round to before another. For more than one round,
  // they include all with which they take turns.
  [[nodiscard]] std::vector<LaneRange> nodes_run(RankRange ranks, int round, int end_round) const;

  int lanes_;
  Hosts hosts_;
  SumScope scope_;
  int group_;
  // No group spans two hosts.
  bool is_nested_ = true;
};

}  // namespace muond
