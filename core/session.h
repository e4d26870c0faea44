#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "core/session_plan.h"
#include "core/sharding/gradient_reducer.h"
#include "core/sharding/trainer_rows.h"
#include "core/sharding/weight_publisher.h"
#include "core/state/inherited.h"
#include "core/state/row_gatherer.h"
#include "core/state/tensor_map.h"

namespace muond {

struct Rates {
  double muon = 0;
  double adam = 0;
};

// The settings that a trainer may change between steps, beside the rates.
struct Tuning {
  double muon_momentum = 0;
  double muon_weight_decay = 0;
  double adam_beta1 = 0;
  double adam_weight_decay = 0;
};

struct StepExtras {
  // The sum of the lanes is divided by this, before anything else.
  double gradient_divisor = 1;
  // By parameter: an FP32 factor for each row, on the device, applied after the update and before
  // publishing.
  std::map<int, at::Tensor> row_factors;
  bool measure = false;
  // Called once the whole update is in the device's queue, before the step's one wait for it.
  std::function<void()> while_device_works;
};

// The same on every rank, but for the time.
struct StepReport {
  // Before clipping. NaN for a skipped step.
  double grad_norm = 0;
  double clip_factor = 1;
  // Parameters whose gradient is not finite. If there is one, the step changed nothing.
  std::vector<int> non_finite;
  // Parameters with a direction so small that the normaliser's epsilon shrank their update.
  std::vector<int> collapsed;
  // If the step was measured.
  std::vector<ParameterHealth> health;
  double newton_schulz_ms = 0;
};

// One rank's part in training some parameters with Muon + AdamW, with the FP32 masters and state
// sharded by rows. The worker, muond::Optimizer and the tests all train through it. Its results do
// not depend on the rank count, the layout or who holds which rows.
//
// Call `start` or `load` first. A step is then `add_round` for each round of `plan().reduction`,
// and `step`. All calls but `save` and `tune` are collective, and work on the weights' device
// whichever one is current.
//
// In another trainer, which has laid out the weights and reduces the gradients, a step is
// `step_held` alone. That trainer's weights are then the truth: each step starts from them, and
// `load` leaves them as they are.
class Session {
 public:
  // Elements `first` to `first + count` of a parameter.
  using Values = std::function<at::Tensor(int parameter, std::int64_t first, std::int64_t count)>;

  // `weights` are the model's tensors, whole and contiguous on one device, all FP32 or all BF16.
  // The session writes them. Weights that share a storage are read by the same stages. `host` joins
  // the same ranks without the device, and spares a step on GPUs one wait. The communicators
  // outlive the session. Throws kInvalid for a bad argument.
  Session(const std::vector<ParameterSpec>& specs, const SessionSettings& settings,
          Communicator& comm, std::span<const at::Tensor> weights, Communicator* host = nullptr);
  // For the weights that `settings.holdings` describes. It does not communicate.
  Session(const std::vector<ParameterSpec>& specs, const SessionSettings& settings,
          Communicator& comm, at::Device device);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  // Sets the masters and the weights. A rank asks only for the values that it owns.
  void start(const Values& values);
  // Sets the masters from whole weights that are equal on all ranks. It does not communicate.
  void start_from(std::span<const at::Tensor> weights);

  // Takes a state that any number of ranks saved, and reads only this rank's rows of it. For a
  // fork, `before` gives the settings that it was saved under. If it does not fit on some rank, all
  // ranks throw and nothing has changed.
  void load(const std::vector<SavedParameter>& saved, const RowIndex& rows,
            const std::optional<OptimizerSettings>& before = {});
  // The same from tensors by name. If `read` throws an Error on some rank, all ranks do.
  void load(const std::function<const TensorMap&()>& read);

  // A copy of this rank's share, on `device` if that is given; frozen rows may then be views.
  // Where the holdings are a partition, it has every row of which this rank holds a part.
  [[nodiscard]] SavedState save(std::optional<at::Device> device = {}) const;
  // The same on the CPU, for a job's checkpoint. From a GPU its tensors share pinned blocks.
  [[nodiscard]] SavedState snapshot() const;
  // With holdings: all ranks' shares on the CPU, for rank `to` or for all. The others get nothing.
  [[nodiscard]] SavedState gather(std::optional<int> to) const;

  // Throws kInvalid, and then changes nothing.
  void tune(const Tuning& tuning);

  // See GradientReducer::add_round. The first takes all parameters, and does not write to them.
  void add_round(std::span<const at::Tensor> gradients);
  void give_round(std::span<const at::Tensor> gradients, std::span<const int> chosen);
  // Waits for the gradients' sums, as `step` otherwise does.
  void finish_rounds();

  // See WeightPublisher::hold.
  void hold_weights(std::span<const int> now, std::span<const int> next);

  // Clips, updates and publishes. A parameter that had a gradient in no lane is left as it is.
  StepReport step(const Rates& rates, const StepExtras& extras = {});
  // The same, on this rank's part of each parameter and of its reduced gradient; see
  // TrainerRows::collect. A frozen parameter's are not looked at.
  StepReport step_held(std::span<const at::Tensor> weights, std::span<const at::Tensor> gradients,
                       const Rates& rates, const StepExtras& extras = {});

  // Exchanges the masters and their average, and publishes. Call it again before anything but
  // `hold_weights`.
  void swap_average();

  [[nodiscard]] const SessionPlan& plan() const { return plan_; }
  [[nodiscard]] const std::vector<Parameter>& parameters() const { return plan_.parameters; }
  [[nodiscard]] std::int64_t own_state_bytes() const;

 private:
  Session(SessionPlan plan, Communicator& comm, Communicator& host,
          std::span<const at::Tensor> weights, std::optional<at::Device> device);

  // Collective. By parameter: whether any rank has a gradient for it.
  [[nodiscard]] std::vector<bool> find_active() const;
  void count_updates(const std::vector<bool>& active, int more);
  // Collective, and the host's one wait for the device. Takes MuonUpdate's flags, and returns the
  // parameters that any rank has flagged.
  [[nodiscard]] std::vector<int> wait_for_collapsed(const at::Tensor& flags) const;
  [[nodiscard]] SavedState with_shared_state(std::vector<StateRows> rows) const;
  void check_fit(const std::vector<Inherited>& inherited, const RowIndex& rows, bool is_fork) const;
  void set_masters(const Values& values);
  void publish_masters();
  void check_held(std::span<const at::Tensor> weights, std::span<const at::Tensor> gradients) const;
  void follow_held_weights();
  void release_held_weights();
  void borrow_cut_rows();
  void scale_rows(const std::map<int, at::Tensor>& factors, const std::vector<bool>& active,
                  const GradientScale* scale);
  void update_adam(const std::vector<bool>& active, double group_lr, const GradientScale* scale);
  void update_average(double decay, const GradientScale* scale);
  void publish_early(std::span<const int> pieces, const std::vector<bool>& active,
                     const StepExtras& extras);

  SessionPlan plan_;
  at::Device device_;
  std::vector<int> own_pieces_;
  // Of all ranks.
  std::vector<int> adam_pieces_;
  OptimizerState state_;
  // There are either the first two or the third.
  std::unique_ptr<GradientReducer> reducer_;
  std::unique_ptr<WeightPublisher> publisher_;
  std::unique_ptr<TrainerRows> holdings_;
  GradientRows& gradients_;
  WeightRows& weights_;
  StepContext context_;
  MuonUpdate muon_;
  // With holdings. The rows are copies of those that another rank owns and this one holds a part
  // of.
  std::optional<RowGatherer> gatherer_;
  std::vector<StateRows> borrowed_;
};

}  // namespace muond
