#pragma once

#include <deque>

#include "core/comm/some_ranks.h"
#include "core/sharding/gradient_reducer.h"
#include "core/sharding/step_rows.h"
#include "core/sharding/teams.h"
#include "core/sharding/weight_publisher.h"

namespace muond {

// A rank's gradients and weights in a job. In each of its teams it reduces the first and publishes
// the second. Tensors and pieces have the numbers of the world's plan.
class TeamRows final : public GradientRows, public WeightRows {
 public:
  // `reduction` is that of the team of all ranks. For the rest, see WeightPublisher. The teams and
  // `comm` outlive it.
  TeamRows(std::span<const Team> teams, const Reduction& reduction, Communicator& comm,
           std::span<const at::Tensor> weights, Copies copies, std::span<const at::Tensor> masters);

  // In both, `gradients` is by tensor; see GradientReducer::add_lane.
  //
  // Adds the lane of the group's rank at `place`, for those of `tensors` that are this rank's
  // experts. A round takes that of each rank that has one.
  void add_expert_lane(std::span<const at::Tensor> gradients, std::span<const int> tensors,
                       int place);
  // Collective. Adds this rank's lane, if it has one, for the others of `tensors`, and ends the
  // round for all of them.
  void add_round(std::span<const at::Tensor> gradients, std::span<const int> tensors,
                 bool gives_up);
  // Collective, after each tensor's last round. Waits for the sums.
  void finish_rounds();

  [[nodiscard]] const at::Tensor& gradient(int piece) const override;
  [[nodiscard]] const std::vector<std::int64_t>& present() const override { return present_; }
  void reset() override;

  [[nodiscard]] const at::Tensor& rows(int piece) const override;
  void publish_early(std::span<const int> pieces) override;
  void publish(const std::vector<bool>& changed) override;
  // See WeightPublisher::hold.
  void hold(std::span<const int> now, std::span<const int> next);

 private:
  struct Membership {
    Membership(const Team& given, Reduction of_all, Communicator& world,
               std::span<const at::Tensor> weights, Copies copies,
               std::span<const at::Tensor> masters);
    // The team's numbers of those of `tensors` that it has and trains.
    [[nodiscard]] std::vector<int> trained(std::span<const int> tensors) const;

    const Team& team;
    SomeRanks comm;
    Reduction reduction;
    GradientReducer reducer;
    WeightPublisher publisher;
  };

  // Adds the lane that `rank` has in the round, if any.
  void add_lane(Membership& member, std::span<const at::Tensor> gradients,
                std::span<const int> tensors, int rank, bool gives_up);

  int rank_;
  // The team of all ranks, and then any other.
  std::deque<Membership> memberships_;
  // By piece of those teams: the membership, and the piece's number there.
  std::vector<std::pair<const Membership*, int>> homes_;
  std::vector<std::int64_t> present_;
};

// How a team adds its lanes, given how the team of all ranks does.
[[nodiscard]] Reduction reduction_of(const Team& team, Reduction of_all);

}  // namespace muond
