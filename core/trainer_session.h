#pragma once

#include "core/session_plan.h"
#include "core/sharding/trainer_rows.h"

namespace muond {

// This rank's tensors, by parameter. A frozen parameter's are not looked at.
struct TrainerTensors {
  // Contiguous boxes; see TrainerRows::collect.
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> gradients;
  // Each is one number on the CPU.
  std::vector<at::Tensor> updates;
  // By the name of a StateKind, in FP32. Numbers per matrix are whole and on the CPU. The others
  // are contiguous boxes. An FP32 weight is its own master.
  std::map<std::string, std::vector<at::Tensor>, std::less<>> state;
};

// What a parameter's group sets for one step. See Parameter.
struct Tuning {
  double lr = 0;
  double weight_decay = 0;
  double momentum = 0;
  double beta2 = 0;
  double eps = 0;
};

// One rank's part in another trainer, which has laid out the weights and the state, and reduces the
// gradients. It runs the same OptimizerStep as a Session, and keeps only buffers between steps.
//
// A step has two halves. Between them the trainer adds up the gradients' squares, so that sessions
// over different ranks and devices clip and skip as one.
class TrainerSession {
 public:
  // `settings.trainer_layouts` says who holds what. `comm` outlives the session.
  TrainerSession(std::vector<Parameter> parameters, const SessionSettings& settings,
                 Communicator& comm, at::Device device);
  TrainerSession(const TrainerSession&) = delete;
  TrainerSession& operator=(const TrainerSession&) = delete;

  // Collective. Returns this rank's `gradient_squares`. Throws kInvalid for a tensor that does not
  // fit.
  [[nodiscard]] at::Tensor begin_step(TrainerTensors tensors);
  // Collective. Updates the tensors in place. For `replicas`, see StepContext.
  StepReport finish_step(std::span<const Tuning> tunings, const StepExtras& extras,
                         Communicator* replicas);
  // Lets go of the tensors, whether or not the step was finished.
  void release();

 private:
  void check(const TrainerTensors& tensors) const;
  // Between these two, the state refers to the trainer's tensors.
  void bind_state();
  void store_state();
  void bind_masters();

  SessionPlan plan_;
  OptimizerState state_;
  TrainerRows rows_;
  StepContext context_;
  OptimizerStep step_;
  // The tensors of the step that is under way.
  TrainerTensors tensors_;
  std::vector<std::pair<StateKind, Spread>> spreads_;
};

}  // namespace muond
