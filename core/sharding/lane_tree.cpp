#include "core/sharding/lane_tree.h"

#include <algorithm>
#include <bit>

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

LaneSchedule::LaneSchedule(int lanes, Hosts hosts, SumScope scope)
    : lanes_(lanes),
      hosts_(std::move(hosts)),
      scope_(hosts_.ranks() == 1 ? SumScope::kRank : scope) {}

int LaneSchedule::first_of(int rank) const {
  return lanes_ / hosts_.ranks() * rank + std::min(rank, lanes_ % hosts_.ranks());
}

std::pair<int, int> LaneSchedule::scope_of(int rank) const {
  if (scope_ == SumScope::kRank) return {rank, rank + 1};
  if (scope_ == SumScope::kAll) return {0, hosts_.ranks()};
  return {hosts_.first(hosts_.of(rank)), hosts_.end(hosts_.of(rank))};
}

std::optional<int> LaneSchedule::lane_of(int rank, int round) const {
  if (round >= count_of(rank)) return std::nullopt;
  const auto [first, end] = scope_of(rank);
  return first_of(first) + round * (end - first) + rank - first;
}

std::vector<LaneRange> LaneSchedule::from_rank(int rank, int round) const {
  if (scope_ == SumScope::kRank) {
    if (round + 1 < rounds()) return {};
    return nodes_of({first_of(rank), first_of(rank + 1)}, lanes_);
  }
  const std::optional<int> lane = lane_of(rank, round);
  return lane ? std::vector{LaneRange{*lane, *lane + 1}} : std::vector<LaneRange>();
}

std::vector<LaneRange> LaneSchedule::from_host(int host, int round) const {
  const int first = hosts_.first(host);
  const int end = hosts_.end(host);
  if (scope_ == SumScope::kAll) {
    const int start = round * hosts_.ranks();
    return nodes_of({start + first, std::min(lanes_, start + end)}, lanes_);
  }
  if (round + 1 < rounds()) return {};
  return nodes_of({first_of(first), first_of(end)}, lanes_);
}

int LaneSchedule::most_kept(int rank) const {
  const auto [first, end] = scope_of(rank);
  std::size_t most = 0;
  for (int done = first_of(first); done < first_of(end);) {
    done = std::min(first_of(end), done + end - first);
    most = std::max(most, nodes_of({first_of(first), done}, lanes_).size());
  }
  return static_cast<int>(most);
}

}  // namespace muond
