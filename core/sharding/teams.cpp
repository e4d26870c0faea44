#include "core/sharding/teams.h"

#include <map>

namespace muond {
namespace {

PlanOptions options_of(const Team& team, const PlanOptions& world) {
  const Hosts hosts = world.checked_hosts();
  PlanOptions own = world;
  own.world_size = world.world_size / team.stride;
  own.hosts.assign(hosts.count(), 0);
  for (int member = 0; member < own.world_size; ++member)
    ++own.hosts[hosts.of(team.rank_of(member))];
  std::erase(own.hosts, 0);
  for (std::vector<int>& group : own.groups) group = places_in(team.tensors, group);
  return own;
}

}  // namespace

std::vector<int> places_in(const std::vector<int>& sorted, std::span<const int> wanted) {
  std::vector<int> places;
  for (const int number : wanted) {
    const auto found = std::ranges::lower_bound(sorted, number);
    if (found != sorted.end() && *found == number)
      places.push_back(static_cast<int>(found - sorted.begin()));
  }
  return places;
}

std::vector<Team> plan_teams(std::vector<TensorRows> tensors, const PlanOptions& options,
                             const ExpertPlaces& places) {
  std::map<int, Team> by_place{{-1, {}}};
  for (int index = 0; index < std::ssize(tensors); ++index)
    by_place[places.place_of(index)].tensors.push_back(index);
  if (by_place.size() > 1 && !options.fixed_rows.empty())
    throw std::invalid_argument("experts across ranks take no row partition");

  std::vector<Team> teams;
  for (auto& [place, team] : by_place) {
    if (place >= 0) std::tie(team.first_rank, team.stride) = std::pair(place, places.group_ranks());
    std::vector<TensorRows> own;
    own.reserve(team.tensors.size());
    for (const int index : team.tensors) own.push_back(std::move(tensors[index]));
    team.shards = plan_shards(std::move(own), options_of(team, options));
    teams.push_back(std::move(team));
  }
  return teams;
}

ShardPlan join_plans(std::vector<Team>& teams) {
  const ShardPlan& of_all = teams.front().shards;
  ShardPlan plan{of_all.world_size, of_all.replicas, of_all.buffer_elements};
  plan.hosts = of_all.hosts;
  // By tensor: its team, and its number there.
  std::map<int, std::pair<std::size_t, int>> homes;
  for (std::size_t team = 0; team < teams.size(); ++team) {
    for (int number = 0; const int tensor : teams[team].tensors) homes[tensor] = {team, number++};
  }
  // By team: its matrices' numbers in the world's plan.
  std::vector<std::vector<int>> matrices(teams.size());
  for (const auto& [tensor, home] : homes) {
    Team& team = teams[home.first];
    std::vector<int>& numbers = matrices[home.first];
    const TensorRows& rows = plan.tensors.emplace_back(team.shards.tensors[home.second]);
    for (std::size_t count = 0; count < rows.matrix_rows.size(); ++count) {
      plan.matrices.emplace_back(team.shards.matrices[numbers.size()]).tensor = tensor;
      numbers.push_back(static_cast<int>(plan.matrices.size()) - 1);
    }
    for (const int index : team.shards.pieces_of(home.second)) {
      const Piece& piece = team.shards.pieces[index];
      team.pieces.push_back(static_cast<int>(plan.pieces.size()));
      plan.pieces.push_back({tensor, piece.matrix < 0 ? -1 : numbers[piece.matrix], piece.first_row,
                             piece.rows, team.rank_of(piece.rank)});
    }
  }
  for (std::size_t team = 0; team < teams.size(); ++team) {
    for (Batch batch : teams[team].shards.batches) {
      batch.rank = teams[team].rank_of(batch.rank);
      for (int& matrix : batch.matrices) {
        matrix = matrices[team][matrix];
        plan.matrices[matrix].batch = static_cast<int>(plan.batches.size());
      }
      plan.batches.push_back(std::move(batch));
    }
  }
  return plan;
}

}  // namespace muond
