#include "core/sharding/lane_tree.h"

#include <algorithm>
#include <bit>
#include <iterator>

namespace muond {

bool are_halves(LaneRange left, LaneRange right, int lanes) {
  const int half = left.end - left.first;
  return left.end == right.first && std::has_single_bit(static_cast<unsigned>(half)) &&
         left.first % (2 * half) == 0 && right.end == std::min(lanes, left.end + half);
}

std::vector<LaneRange> nodes_of(LaneRange range, int lanes) {
  std::vector<LaneRange> nodes;
  for (int first = range.first; first < range.end; first = nodes.back().end) {
    auto span = static_cast<int>(std::bit_ceil(static_cast<unsigned>(lanes)));
    while (first % span != 0 || std::min(lanes, first + span) > range.end) span /= 2;
    nodes.push_back({first, std::min(lanes, first + span)});
  }
  return nodes;
}

LaneSchedule::LaneSchedule(int lanes, Hosts hosts, SumScope scope, int group)
    : lanes_(lanes), hosts_(std::move(hosts)), scope_(scope), group_(group) {
  for (int host = 0; host < hosts_.count(); ++host) is_nested_ &= hosts_.first(host) % group == 0;
  if (hosts_.ranks() == 1 || (scope == SumScope::kHost && !is_nested_)) scope_ = SumScope::kRank;
}

int LaneSchedule::first_of(int rank) const {
  return lanes_ / hosts_.ranks() * rank + std::min(rank, lanes_ % hosts_.ranks());
}

RankRange LaneSchedule::turn_takers(int rank) const {
  if (scope_ == SumScope::kRank) return {rank - rank % group_, rank - rank % group_ + group_};
  if (scope_ == SumScope::kAll) return {0, hosts_.ranks()};
  return {hosts_.first(hosts_.of(rank)), hosts_.end(hosts_.of(rank))};
}

std::optional<int> LaneSchedule::lane_of(int rank, int round) const {
  if (round >= count_of(rank)) return std::nullopt;
  const auto [first, end] = turn_takers(rank);
  return first_of(first) + round * (end - first) + rank - first;
}

SumScope LaneSchedule::keeper(int width) const {
  if (scope_ != SumScope::kRank || width == group_) return scope_;
  return is_nested_ ? SumScope::kHost : SumScope::kAll;
}

std::vector<LaneRange> LaneSchedule::nodes_run(RankRange ranks, int round, int end_round) const {
  std::vector<LaneRange> runs;
  for (int rank = ranks.first; rank < ranks.end; rank = turn_takers(rank).end) {
    const auto [first, end] = turn_takers(rank);
    const auto lane = [&, first = first, end = end](int at_round, int at_rank) {
      return std::min(first_of(end), first_of(first) + at_round * (end - first) + at_rank - first);
    };
    const LaneRange run{lane(round, rank), lane(end_round - 1, std::min(end, ranks.end))};
    if (!runs.empty() && runs.back().end == run.first) {
      runs.back().end = run.end;
    } else if (run.first < run.end) {
      runs.push_back(run);
    }
  }
  std::vector<LaneRange> nodes;
  for (const LaneRange run : runs)
    std::ranges::copy(nodes_of(run, lanes_), std::back_inserter(nodes));
  return nodes;
}

std::vector<LaneRange> LaneSchedule::leaving(RankRange ranks, int round, bool kept) const {
  if (!kept) return nodes_run(ranks, round, round + 1);
  if (round + 1 < rounds()) return {};
  return nodes_of({first_of(ranks.first), first_of(ranks.end)}, lanes_);
}

int LaneSchedule::most_kept(RankRange ranks) const {
  std::size_t most = 0;
  for (int done = 1; done <= rounds(); ++done)
    most = std::max(most, nodes_run(ranks, 0, done).size());
  return static_cast<int>(most);
}

}  // namespace muond
