#include "worker/train/engine.h"

#include <ATen/ops/empty.h>

#include "common/fail.h"
#include "common/stopwatch.h"
#include "worker/checkpoint/restore.h"
#include "worker/optim/exact_sum.h"
#include "worker/train/environment.h"

namespace muond {

Engine::Engine(const v1::Job& job, const Workload& workload, v1::Environment environment,
               at::Device device, Communicator& host, Communicator& device_comm)
    : job_(job),
      workload_(workload),
      data_digest_(workload.data_digest()),
      environment_(std::move(environment)),
      host_(host),
      device_comm_(device_comm),
      schedules_(schedules_of(job)) {
  std::vector<Parameter> parameters =
      route_parameters(workload.parameters(), routing_settings(job));
  const at::ScalarType type = job.training().precision() == "bf16" ? at::kBFloat16 : at::kFloat;
  for (const Parameter& parameter : parameters) {
    weights_.push_back(at::empty(parameter.spec.shape, at::device(device).dtype(type)));
    weights_.back().set_requires_grad(parameter.route != Route::kFrozen);
  }
  const OptimizerSettings settings = optimizer_settings(job);
  const NsHardware hardware = hardware_of(environment_);
  ShardPlan plan = plan_optimizer(
      parameters, plan_options(settings, hardware, host.world_size(), layout_of(job)));
  optimizer_ = std::make_unique<ShardedOptimizer>(settings, hardware, std::move(parameters),
                                                  std::move(plan), device_comm, weights_);
}

void Engine::start_from(const StartingPoint& start) {
  if (!start.checkpoint) {
    for (const StateRows& rows : optimizer_->state().rows(optimizer_->plan())) {
      if (rows.kind != kMasterKind) continue;
      rows.values.view({-1}).copy_(workload_.initial_values(
          rows.parameter, rows.first_row * rows.values.size(1), rows.values.numel()));
    }
  } else if (const v1::Manifest& manifest = start.checkpoint->manifest(); start.is_origin) {
    restore_state(*start.checkpoint,
                  carry_compatible(manifest, optimizer_->parameters(), optimizer_->settings()),
                  *optimizer_);
    step_ = manifest.step();
  } else {
    restore_state(*start.checkpoint, carry_all(manifest, optimizer_->parameters()), *optimizer_);
    step_ = manifest.step();
    skipped_steps_ = manifest.skipped_steps();
    skipped_in_a_row_ = manifest.skipped_in_a_row();
    // Checksums cover the files. This covers the way from the files to the live state.
    const Snapshot loaded = snapshot();
    if (fingerprint(loaded.manifest, sum(host_, hash_rows(loaded))) != manifest.fingerprint()) {
      fail(ErrorKind::kDamaged,
           "the state loaded from step {} does not have that checkpoint's fingerprint", step_);
    }
  }
  optimizer_->publish_masters();
}

std::int64_t Engine::own_state_bytes() const {
  std::int64_t bytes = 0;
  for (const StateRows& rows : optimizer_->state().rows(optimizer_->plan())) {
    bytes += static_cast<std::int64_t>(rows.values.nbytes());
  }
  return bytes;
}

Engine::Step Engine::train_step() {
  const Stopwatch whole_step;
  ++step_;

  std::vector<at::Tensor> losses;
  for (int first = 0; first < workload_.lanes(); first += host_.world_size()) {
    const int lanes = std::min(host_.world_size(), workload_.lanes() - first);
    const LaneResult lane = host_.rank() < lanes
                                ? workload_.run_lane(step_, first + host_.rank(), weights_)
                                : LaneResult();
    losses.insert(losses.end(), lane.losses.begin(), lane.losses.end());
    optimizer_->add_round(lane.gradients, lanes);
  }
  // A GPU is still working here. Waiting through the communicator keeps that under a deadline, and
  // starts the optimizer's clock when the gradients really are reduced.
  std::ignore = sum(device_comm_, std::vector<std::int64_t>(1));

  const Stopwatch optimizer_step;
  const Rates rates{schedules_.muon ? schedules_.muon->at(step_) : 0, schedules_.adam.at(step_)};
  const StepReport report = optimizer_->step(rates);

  Step result;
  v1::StepMetrics& metrics = result.metrics;
  metrics.set_optimizer_ms(optimizer_step.milliseconds());
  for (const int index : report.non_finite)
    result.non_finite.push_back(workload_.parameters()[index].name);
  for (const int index : report.collapsed)
    result.collapsed.push_back(workload_.parameters()[index].name);
  if (report.non_finite.empty()) {
    skipped_in_a_row_ = 0;
    metrics.set_grad_norm(report.grad_norm);
    metrics.set_clip_factor(report.clip_factor);
  } else {
    ++skipped_in_a_row_;
    ++skipped_steps_;
  }
  metrics.set_step(step_);
  metrics.set_skipped_steps(skipped_steps_);
  if (schedules_.muon) metrics.set_lr_muon(rates.muon);
  metrics.set_lr_adamw(rates.adam);

  const auto targets = static_cast<double>(workload_.targets_per_step());
  if (targets > 0) {
    std::vector<double> terms;
    terms.reserve(losses.size());
    for (const at::Tensor& loss : losses) terms.push_back(loss.item<double>());
    if (const double loss = exact_total(terms) / targets; std::isfinite(loss))
      metrics.set_loss(loss);
  }
  metrics.set_step_ms(whole_step.milliseconds());
  if (targets > 0) metrics.set_tokens_per_second(targets / metrics.step_ms() * 1000);
  return result;
}

std::optional<double> Engine::evaluate(const std::function<bool()>& interrupted) {
  constexpr std::int64_t kRoundsBetweenChecks = 4;
  std::vector<double> terms;
  for (std::int64_t round = 0; round * host_.world_size() < workload_.validation_batches();
       ++round) {
    if (round > 0 && round % kRoundsBetweenChecks == 0 && interrupted()) return std::nullopt;
    const std::int64_t batch = round * host_.world_size() + host_.rank();
    if (batch < workload_.validation_batches())
      terms.push_back(workload_.validation_loss(batch, weights_));
  }
  return exact_total(terms) / static_cast<double>(workload_.validation_targets());
}

Snapshot Engine::snapshot() const {
  v1::Manifest position;
  position.set_step(step_);
  position.set_skipped_steps(skipped_steps_);
  position.set_skipped_in_a_row(skipped_in_a_row_);
  position.mutable_data()->set_samples_taken(step_ * job_.training().batch_size());
  position.mutable_data()->set_digest(data_digest_);
  *position.mutable_environment() = environment_;
  *position.mutable_job() = job_;
  const auto add_scheduler = [&](const char* group, const LrSchedule& schedule) {
    v1::SchedulerState& state = *position.add_schedulers();
    state.set_group(group);
    state.set_steps_taken(step_);
    if (step_ > 0) state.set_last_lr(schedule.at(step_));
  };
  if (schedules_.muon) add_scheduler("muon", *schedules_.muon);
  add_scheduler("adamw", schedules_.adam);
  return take_snapshot(*optimizer_, std::move(position));
}

double Engine::exact_total(const std::vector<double>& own_terms) {
  std::vector<std::int64_t> words(exact_sum::kWords);
  for (const double term : own_terms) exact_sum::add_to(words.data(), term);
  return exact_sum::value(sum(host_, words).data());
}

}  // namespace muond
