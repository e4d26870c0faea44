#pragma once

#include "core/sharding/expert_places.h"
#include "core/sharding/shard_plan.h"

namespace muond {

// Ranks that hold the same tensors, and share their state and their Newton-Schulz as a world of
// their own would. One team is all ranks. With experts across ranks, each place of the groups that
// has experts is another, with a member in each group.
struct Team {
  [[nodiscard]] int rank_of(int member) const { return first_rank + member * stride; }
  [[nodiscard]] bool has(int rank) const { return rank % stride == first_rank; }

  int first_rank = 0;
  int stride = 1;
  // Its ranks are the members, and it has only the team's tensors.
  ShardPlan shards;
  // The numbers of those tensors and of their pieces in the world's plan, in order.
  std::vector<int> tensors;
  std::vector<int> pieces;
};

// The places in `sorted` of those of `wanted` that it has: a team's own numbers for the world's.
[[nodiscard]] std::vector<int> places_in(const std::vector<int>& sorted,
                                         std::span<const int> wanted);

// The first is the team of all ranks.
[[nodiscard]] std::vector<Team> plan_teams(std::vector<TensorRows> tensors,
                                           const PlanOptions& options, const ExpertPlaces& places);

// The world's plan. It also fills in the teams' `pieces`.
[[nodiscard]] ShardPlan join_plans(std::vector<Team>& teams);

}  // namespace muond
