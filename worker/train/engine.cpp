#include "worker/train/engine.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include "core/base/fail.h"
#include "core/base/stopwatch.h"
#include "core/kernels/exact_sum.h"
#include "worker/checkpoint/restore.h"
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
    if (residence_of(job).sharded_weights) free_storage(weights_.back());
  }
  const OptimizerSettings settings = optimizer_settings(job);
  const NsHardware hardware = hardware_of(environment_);
  ShardPlan plan = plan_optimizer(
      parameters, plan_options(settings, hardware, host.world_size(), layout_of(job)));
  optimizer_ =
      std::make_unique<ShardedOptimizer>(settings, hardware, std::move(parameters), std::move(plan),
                                         device_comm_, weights_, residence_of(job));
  lanes_ = std::make_unique<LaneRunner>(job_, workload, weights_, *optimizer_, host);
}

void Engine::start_from(const StartingPoint& start) {
  if (start.checkpoint) {
    const v1::Manifest& manifest = start.checkpoint->manifest();
    const std::int64_t size = job_.training().micro_batch_size();
    micro_batches_taken_ =
        job_.has_data() ? (manifest.data().samples_taken() + size - 1) / size : manifest.step();
  }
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
  const double talked_before = device_comm_.milliseconds();
  const v1::Training& training = job_.training();
  ++step_;
  StepExtras extras;
  extras.measure = training.stats_every() > 0 &&
                   (step_ % training.stats_every() == 0 || step_ == training.steps());
  const bool wants_logits =
      job_.model().has_hidden_size() && (extras.measure || training.muon().has_qk_clip());

  Step result;
  v1::StepMetrics& metrics = result.metrics;
  const std::vector<Pass::Figures> figures = lanes_->train(micro_batches_taken_, wants_logits);
  micro_batches_taken_ += micro_batches_of(training, job_.has_data());
  const double own_ms = whole_step.milliseconds() - (device_comm_.milliseconds() - talked_before);
  // A GPU is still working here. Waiting through the communicator keeps that under a deadline, and
  // starts the optimizer's clock when the gradients really are reduced.
  std::vector<std::int64_t> own_time(host_.world_size());
  if (!figures.empty()) own_time[host_.rank()] = std::llround(1000 * own_ms) / std::ssize(figures);
  result.pass_microseconds = sum(device_comm_, own_time);

  const Stopwatch optimizer_step;
  if (wants_logits) {
    const at::Tensor logits = largest_logits(figures);
    if (const auto largest = logits.max().item<double>(); std::isfinite(largest))
      metrics.set_max_attention_logit(largest);
    if (training.muon().has_qk_clip())
      extras.row_factors = workload_.qk_clip_factors(logits, training.muon().qk_clip());
  }
  const Rates rates{schedules_.muon ? schedules_.muon->at(step_) : 0, schedules_.adam.at(step_)};
  const StepReport report = optimizer_->step(rates, extras);
  metrics.set_optimizer_ms(optimizer_step.milliseconds());

  metrics.set_step(step_);
  if (schedules_.muon) metrics.set_lr_muon(rates.muon);
  metrics.set_lr_adamw(rates.adam);
  add_report(report, result);
  add_losses(figures, metrics);
  for (const Pass::Figures& own : figures) metrics.set_data_ms(metrics.data_ms() + own.data_ms);
  if (weights_.front().is_cpu()) {
    metrics.set_forward_backward_ms(own_ms - metrics.data_ms());
    metrics.set_communication_ms(device_comm_.milliseconds() - talked_before);
    metrics.set_newton_schulz_ms(report.newton_schulz_ms);
  }
  metrics.set_step_ms(whole_step.milliseconds());
  const auto targets = static_cast<double>(workload_.targets_per_step());
  if (targets > 0) metrics.set_tokens_per_second(targets / metrics.step_ms() * 1000);
  return result;
}

void Engine::add_report(const StepReport& report, Step& step) {
  const std::vector<Parameter>& parameters = optimizer_->parameters();
  for (const int index : report.non_finite) step.non_finite.push_back(parameters[index].spec.name);
  for (const int index : report.collapsed) step.collapsed.push_back(parameters[index].spec.name);
  if (report.non_finite.empty()) {
    skipped_in_a_row_ = 0;
    step.metrics.set_grad_norm(report.grad_norm);
    step.metrics.set_clip_factor(report.clip_factor);
  } else {
    ++skipped_in_a_row_;
    ++skipped_steps_;
  }
  step.metrics.set_skipped_steps(skipped_steps_);

  for (const ParameterHealth& health : report.health) {
    constexpr std::size_t kLongestName = 250;
    v1::ParameterStats& row = step.parameters.emplace_back();
    row.set_step(step_);
    row.set_name(parameters[health.parameter].spec.name.substr(0, kLongestName));
    row.set_route(std::string(route_name(parameters[health.parameter].route)));
    row.set_gradient_rms(health.gradient_rms);
    row.set_update_rms(health.update_rms);
    row.set_weight_rms(health.weight_rms);
    if (health.weight_rms > 0) row.set_update_ratio(health.update_rms / health.weight_rms);
    row.set_effective_lr(health.effective_lr);
    if (health.magma_damping) row.set_magma_damping(*health.magma_damping);
    if (!health.singular_values) continue;
    row.set_min_singular_value(health.singular_values->first);
    row.set_max_singular_value(health.singular_values->second);
  }
}

void Engine::add_losses(const std::vector<Pass::Figures>& figures, v1::StepMetrics& metrics) {
  const auto mean = [&](at::Tensor Pass::Figures::* term, std::int64_t count) {
    std::vector<double> terms;
    for (const Pass::Figures& own : figures) {
      if ((own.*term).defined()) terms.push_back((own.*term).item<double>());
    }
    return exact_total(terms) / static_cast<double>(count);
  };
  if (workload_.targets_per_step() == 0) return;
  if (const double loss = mean(&Pass::Figures::loss, workload_.targets_per_step());
      std::isfinite(loss)) {
    metrics.set_loss(loss);
  }
  if (job_.model().num_experts() == 0) return;
  if (const double loss = mean(&Pass::Figures::aux_loss, micro_batches_of(job_.training(), true));
      std::isfinite(loss)) {
    metrics.set_aux_loss(loss);
  }
}

at::Tensor Engine::largest_logits(const std::vector<Pass::Figures>& figures) {
  const v1::Model& model = job_.model();
  at::Tensor own =
      at::full({model.num_hidden_layers(), model.num_attention_heads()}, -INFINITY, at::kFloat);
  for (const Pass::Figures& pass : figures) own = own.maximum(pass.largest_logits.cpu());
  at::Tensor largest = own.clone();
  for (const std::string& bytes : all_gather(host_, std::string(bytes_of(own)))) {
    bytes.copy(static_cast<char*>(own.data_ptr()), own.nbytes());
    largest = largest.maximum(own);
  }
  return largest;
}

std::optional<double> Engine::evaluate(const std::function<bool()>& interrupted) {
  constexpr std::int64_t kRoundsBetweenChecks = 4;
  std::vector<double> terms;
  for (std::int64_t round = 0; round * host_.world_size() < workload_.validation_batches();
       ++round) {
    if (round > 0 && round % kRoundsBetweenChecks == 0 && interrupted()) return std::nullopt;
    terms.push_back(lanes_->validate(round * host_.world_size() + host_.rank()));
  }
  return exact_total(terms) / static_cast<double>(workload_.validation_targets());
}

Snapshot Engine::snapshot() const {
  v1::Manifest position;
  position.set_step(step_);
  position.set_skipped_steps(skipped_steps_);
  position.set_skipped_in_a_row(skipped_in_a_row_);
  position.mutable_data()->set_samples_taken(micro_batches_taken_ *
                                             job_.training().micro_batch_size());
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
