#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>

#include "core/comm/timed_communicator.h"
#include "models/buffers.h"
#include "muond/v1/run.pb.h"
#include "worker/checkpoint/snapshot.h"
#include "worker/job/job_settings.h"
#include "worker/job/job_workload.h"
#include "worker/train/starting_point.h"

namespace muond {

// The experiment itself: the weights, the session and the position in the data. No clock, file or
// daemon affects it. Every call is collective, and returns the same on all ranks but for timings.
class Engine {
 public:
  struct Step {
    v1::StepMetrics metrics;
    // Names of parameters.
    std::vector<std::string> non_finite;
    std::vector<std::string> collapsed;
    // If the step was measured.
    std::vector<v1::ParameterStats> parameters;
    // By rank: its time per micro-batch; 0 for a rank that ran none.
    std::vector<std::int64_t> pass_microseconds;
  };

  // `host` moves CPU tensors and `device_comm` those on `device`; they may be one. Both outlive the
  // engine, as does `workload`.
  Engine(const v1::Job& job, const Workload& workload, const std::vector<Parameter>& parameters,
         v1::Environment environment, at::Device device, Communicator& host,
         Communicator& device_comm, const v1::Placement& placement = {});

  // Call once, before the others. A checkpoint that needs its base gets it from the workload.
  void start_from(StartingPoint& start);

  // Steps finished or skipped.
  [[nodiscard]] std::int64_t step() const { return step_; }
  [[nodiscard]] int skipped_in_a_row() const { return skipped_in_a_row_; }
  [[nodiscard]] std::int64_t own_state_bytes() const { return session_->state_bytes(); }

  // With `measures`, it is measured whatever the job says.
  Step train_step(bool measures = false);
  // This rank's own loss for the run's first micro-batch, with the weights as they are now.
  [[nodiscard]] double rehearse();
  // The loss of one sample of the next step, as `Workload::score_sample` gives it.
  [[nodiscard]] PassResult score_sample(std::int64_t micro_batch, std::int64_t sample);
  // Gives `work` the weights for at most one forward pass.
  void with_weights(const std::function<void(Pass&)>& work);

  // Over the whole validation set; nothing if `interrupted`, which is collective and is asked now
  // and then, returned true. Only rank 0 has what a task's `evaluate` gives.
  [[nodiscard]] std::optional<v1::Evaluation> evaluate(const std::function<bool()>& interrupted);
  // The same, with the average of the weights in their place.
  [[nodiscard]] std::optional<v1::Evaluation> evaluate_average(
      const std::function<bool()>& interrupted);

  [[nodiscard]] Snapshot snapshot() const;

 private:
  // Of whichever weights the model holds.
  [[nodiscard]] std::optional<v1::Evaluation> evaluate_loaded(
      const std::function<bool()>& interrupted, bool is_of_average);
  [[nodiscard]] StepState state(std::int64_t step) const;
  [[nodiscard]] bool is_measured(std::int64_t step) const;
  // The number of the next step's first micro-batch.
  [[nodiscard]] std::int64_t next_micro_batch() const;
  [[nodiscard]] std::optional<v1::Evaluation> validate(const std::function<bool()>& interrupted);
  void find_base(CheckpointReader* checkpoint);
  void start_from_initial_values();
  void add_loads(const std::vector<ExpertLoads>& loads, bool is_measured, Step& step) const;
  void add_report(const StepReport& report, Step& step);

  v1::Job job_;
  const Workload& workload_;
  std::string data_digest_;
  v1::Environment environment_;
  Communicator& host_;
  TimedCommunicator device_comm_;
  DeviceTimer passes_timer_;
  DeviceTimer update_timer_;
  Schedules schedules_;
  ModelWeights weights_;
  Buffers buffers_;
  std::unique_ptr<Session> session_;
  std::unique_ptr<LaneRunner> lanes_;
  // What the model's matmuls in a step would take at all ranks' peak rate, or 0.
  double ms_at_peak_ = 0;
  std::string base_digest_;
  // By name, the parameters that checkpoints leave to the base.
  std::set<std::string> in_base_;
  std::int64_t step_ = 0;
  // From here a fork counts its early statistics.
  std::int64_t origin_step_ = 0;
  // In a fork that changed the batch size, this count is no multiple of the step.
  std::int64_t micro_batches_taken_ = 0;
  std::int64_t skipped_steps_ = 0;
  int skipped_in_a_row_ = 0;
};

}  // namespace muond
