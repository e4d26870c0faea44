#pragma once

#include "core/kernels/device_timer.h"
#include "core/session_plan.h"
#include "core/sharding/team_rows.h"
#include "core/state/save_and_load.h"

namespace muond {

// One rank's part in training where muond owns the weights: it reduces the lanes' gradients, runs
// the OptimizerStep on state of its own, and publishes the weights. The worker and
// muond::Optimizer train through it.
//
// Call `start` or `load` first. A step is then `add_round` for each round of `plan().reduction`,
// and `step`. All calls but `save` and `snapshot` are collective, and work on the weights' device
// whichever one is current.
class Session {
 public:
  // Elements `first` to `first + count` of a parameter's rows.
  using Values = std::function<at::Tensor(int parameter, std::int64_t first, std::int64_t count)>;

  // `weights` has each parameter's rows, whole and contiguous on one device, all FP32 or all BF16.
  // The session writes those that this rank holds. Weights that share a storage are read by the
  // same stages. `host` joins the same ranks without the device, and spares a step on GPUs one
  // wait. The communicators outlive the session.
  Session(std::vector<Parameter> parameters, const SessionSettings& settings, Communicator& comm,
          std::span<const at::Tensor> weights, Communicator* host = nullptr);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  // Sets the masters and the weights. A rank asks only for the values that it owns.
  void start(const Values& values);
  // Sets the masters from whole weights that are equal on all ranks. It does not communicate.
  void start_from(std::span<const at::Tensor> weights);

  // See `load_state`. Both also set the weights, and the second takes on the saved scales.
  void load(const std::vector<SavedParameter>& saved, const RowIndex& rows,
            const std::optional<OptimizerSettings>& before = {});
  void load(const std::function<const TensorMap&()>& read);

  // Copies of this rank's share: where it lies, and on the CPU.
  [[nodiscard]] SavedState save() const;
  [[nodiscard]] SavedState snapshot() const { return snapshot_state(context_); }

  // See TeamRows::add_round. The first takes all parameters, and does not write to them.
  void add_round(std::span<const at::Tensor> gradients);
  void give_round(std::span<const at::Tensor> gradients, std::span<const int> chosen);
  // See TeamRows::add_expert_lane. It is not collective.
  void give_expert_lane(std::span<const at::Tensor> gradients, std::span<const int> chosen,
                        int place);
  // Waits for the gradients' sums, as `step` otherwise does.
  void finish_rounds();

  // See WeightPublisher::hold.
  void hold_weights(std::span<const int> now, std::span<const int> next);

  StepReport step(const Rates& rates, const StepExtras& extras = {});

  // Exchanges the masters and their average, and publishes. Call it again before anything but
  // `hold_weights`.
  void swap_average();

  [[nodiscard]] const SessionPlan& plan() const { return plan_; }
  [[nodiscard]] const std::vector<Parameter>& parameters() const { return plan_.parameters; }
  // The memory of this rank's state.
  [[nodiscard]] std::int64_t state_bytes();

 private:
  void set_masters(const Values& values);
  void publish_masters();

  SessionPlan plan_;
  at::Device device_;
  std::vector<int> own_pieces_;
  OptimizerState state_;
  TeamRows rows_;
  DeviceTimer iterations_{device_, "newton_schulz"};
  StepContext context_;
  OptimizerStep step_;
};

}  // namespace muond
