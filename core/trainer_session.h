#pragma once

#include "core/session_plan.h"
#include "core/sharding/trainer_rows.h"
#include "core/state/row_gatherer.h"
#include "core/state/save_and_load.h"

namespace muond {

// One rank's part in another trainer, which has laid out the weights and reduces the gradients. It
// runs the same OptimizerStep as a Session. The trainer's weights are the truth: each step starts
// from them, and `load` leaves them as they are. All calls but the constructor, `save` and
// `state_bytes` are collective.
class TrainerSession {
 public:
  // `settings.trainer_layouts` says who holds what. `comm` outlives the session.
  TrainerSession(std::vector<Parameter> parameters, const SessionSettings& settings,
                 Communicator& comm, at::Device device);
  TrainerSession(const TrainerSession&) = delete;
  TrainerSession& operator=(const TrainerSession&) = delete;

  // Takes this rank's part of each parameter and of its reduced gradient; see TrainerRows::collect.
  // A frozen parameter's are not looked at. `settings` may differ from the first ones in any number
  // but Newton-Schulz's.
  StepReport step(std::span<const at::Tensor> weights, std::span<const at::Tensor> gradients,
                  const OptimizerSettings& settings, const Rates& rates, const StepExtras& extras);

  // See `load_state`.
  void load(const std::function<const TensorMap&()>& read);
  // A copy of this rank's share. Of a parameter that the ranks hold as ranges, it has every row
  // that overlaps this rank's range.
  [[nodiscard]] SavedState save(std::optional<at::Device> device = {}) const;
  // All ranks' shares on the CPU, for rank `to` or for all. The others get nothing.
  [[nodiscard]] SavedState gather(std::optional<int> to) const;

  [[nodiscard]] const SessionPlan& plan() const { return plan_; }
  // Of this rank.
  [[nodiscard]] std::int64_t state_bytes() const;

 private:
  void check_tensors(std::span<const at::Tensor> weights,
                     std::span<const at::Tensor> gradients) const;
  // Between these two, the state and the rows refer to the trainer's tensors.
  void bind_masters();
  void release();
  void borrow_cut_rows();

  SessionPlan plan_;
  OptimizerState state_;
  TrainerRows rows_;
  StepContext context_;
  OptimizerStep step_;
  RowGatherer gatherer_;
  // Copies of the rows that another rank owns, and that overlap this rank's range.
  std::vector<StateRows> borrowed_;
};

}  // namespace muond
