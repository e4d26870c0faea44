#include "core/sharding/team_rows.h"

#include <ATen/core/functional.h>

namespace muond {
namespace {

template <typename All>
auto picked(const All& all, const std::vector<int>& numbers) {
  return c10::fmap(numbers, [&](int number) -> All::value_type { return all[number]; });
}

}  // namespace

Reduction reduction_of(const Team& team, Reduction of_all) {
  of_all.width = team.stride;
  return of_all;
}

TeamRows::Membership::Membership(const Team& given, Reduction of_all, Communicator& world,
                                 std::span<const at::Tensor> weights, Copies copies,
                                 std::span<const at::Tensor> masters)
    : team(given),
      comm(world, team.first_rank, team.stride, team.shards.world_size),
      reduction(reduction_of(team, std::move(of_all))),
      reducer(team.shards, reduction, comm, weights.front().device()),
      publisher(team.shards, comm, picked(weights, team.tensors), copies,
                picked(masters, team.pieces)) {}

std::vector<int> TeamRows::Membership::trained(std::span<const int> tensors) const {
  std::vector<int> own = places_in(team.tensors, tensors);
  std::erase_if(own, [&](int tensor) { return !team.shards.tensors[tensor].trainable; });
  return own;
}

TeamRows::TeamRows(std::span<const Team> teams, const Reduction& reduction, Communicator& comm,
                   std::span<const at::Tensor> weights, Copies copies,
                   std::span<const at::Tensor> masters)
    : rank_(comm.rank()), homes_(masters.size()), present_(weights.size()) {
  for (const Team& team : teams) {
    if (!team.has(rank_)) continue;
    const Membership& member =
        memberships_.emplace_back(team, reduction, comm, weights, copies, masters);
    for (int number = 0; const int piece : team.pieces) homes_[piece] = {&member, number++};
  }
}

void TeamRows::add_lane(Membership& member, std::span<const at::Tensor> gradients,
                        std::span<const int> tensors, int rank, bool gives_up) {
  if (tensors.empty()) return;
  const std::optional<int> lane =
      member.reduction.schedule.lane_of(rank, member.reducer.round_of(tensors.front()));
  if (!lane) return;
  TORCH_CHECK(gradients.size() == present_.size(), "a lane gives one gradient per tensor");
  std::vector<at::Tensor> own;
  for (const int number : tensors) {
    const int tensor = member.team.tensors[number];
    if (own.emplace_back(gradients[tensor]).defined()) present_[tensor] = 1;
  }
  member.reducer.add_lane(tensors, own, *lane, gives_up);
}

void TeamRows::add_expert_lane(std::span<const at::Tensor> gradients, std::span<const int> tensors,
                               int place) {
  if (memberships_.size() == 1) return;
  Membership& member = memberships_.back();
  add_lane(member, gradients, member.trained(tensors), rank_ - member.team.first_rank + place,
           /*gives_up=*/true);
}

void TeamRows::add_round(std::span<const at::Tensor> gradients, std::span<const int> tensors,
                         bool gives_up) {
  for (Membership& member : memberships_) {
    const std::vector<int> trained = member.trained(tensors);
    if (member.team.stride == 1) add_lane(member, gradients, trained, rank_, gives_up);
    member.reducer.end_round(trained);
  }
}

void TeamRows::finish_rounds() {
  for (Membership& member : memberships_) member.reducer.finish();
}

const at::Tensor& TeamRows::gradient(int piece) const {
  return homes_[piece].first->reducer.gradient(homes_[piece].second);
}

void TeamRows::reset() {
  std::ranges::fill(present_, 0);
  for (Membership& member : memberships_) member.reducer.reset();
}

const at::Tensor& TeamRows::rows(int piece) const {
  return homes_[piece].first->publisher.rows(homes_[piece].second);
}

void TeamRows::publish_early(std::span<const int> pieces) {
  for (Membership& member : memberships_)
    member.publisher.publish_early(places_in(member.team.pieces, pieces));
}

void TeamRows::publish(const std::vector<bool>& changed) {
  for (Membership& member : memberships_)
    member.publisher.publish(picked(changed, member.team.tensors));
}

void TeamRows::hold(std::span<const int> now, std::span<const int> next) {
  for (Membership& member : memberships_) {
    member.publisher.hold(places_in(member.team.tensors, now),
                          places_in(member.team.tensors, next));
  }
}

}  // namespace muond
