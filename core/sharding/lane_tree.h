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

// Who runs which lane, and which sums travel when. In a round each rank runs at most one lane. Its
// sums then go to its host's gateways, and the gateways' to the rows' owners.
class LaneSchedule {
 public:
  LaneSchedule(int lanes, Hosts hosts, SumScope scope);

  [[nodiscard]] int lanes() const { return lanes_; }
  [[nodiscard]] SumScope scope() const { return scope_; }
  [[nodiscard]] int rounds() const { return count_of(0); }
  // A rank runs its lanes in the first rounds, and rank 0 starts with lane 0.
  [[nodiscard]] int count_of(int rank) const { return first_of(rank + 1) - first_of(rank); }
  [[nodiscard]] std::optional<int> lane_of(int rank, int round) const;

  // The nodes that leave after a round.
  [[nodiscard]] std::vector<LaneRange> from_rank(int rank, int round) const;
  [[nodiscard]] std::vector<LaneRange> from_host(int host, int round) const;

  // The most nodes that this rank's scope keeps after any round.
  [[nodiscard]] int most_kept(int rank) const;

 private:
  // The lanes of the ranks before this one.
  [[nodiscard]] int first_of(int rank) const;
  // The first rank of its scope, and the one after the last.
  [[nodiscard]] std::pair<int, int> scope_of(int rank) const;

  int lanes_;
  Hosts hosts_;
  SumScope scope_;
};

}  // namespace muond
