#include "worker/train/engine.h"

#include <ATen/ops/from_blob.h>

#include <bit>
#include <numeric>

#include "common/formats/data_position.h"
#include "core/base/fail.h"
#include "core/base/hash.h"
#include "core/base/stopwatch.h"
#include "core/state/fingerprint.h"
#include "worker/report/task_scalars.h"
#include "worker/train/environment.h"
#include "worker/train/peak_rate.h"

namespace muond {
namespace {

// Ranks with other parameters would exchange rows that do not match, or wait for ever.
void check_built_alike(const Workload& workload, const Buffers& buffers, Communicator& comm) {
  Hasher digest;
  for (const ParameterSpec& spec : workload.parameters())
    digest.add(spec.name).add(shape_text(spec.shape)).add(spec.frozen).add(word_of(spec.role));
  const std::vector<std::string> all = all_gather(comm, digest.add(buffers.save()).hex());
  if (std::ranges::count(all, all.front()) == std::ssize(all)) return;
  fail(ErrorKind::kInvalid,
       "the ranks built modules with different parameters or buffers; let the function depend only "
       "on its arguments and the seeded generators, and not on the order of a set");
}

// Collective. By rank on rank 0, and nothing on the others.
std::vector<std::string> gather_on_first(Communicator& comm, std::string bytes) {
  std::vector<std::int64_t> sizes(comm.world_size());
  sizes[comm.rank()] = std::ssize(bytes);
  sizes = sum(comm, sizes);
  const auto transfer = [](int peer, std::string& memory) {
    return Transfer{peer, at::from_blob(memory.data(), {std::ssize(memory)}, at::kByte)};
  };
  if (comm.rank() != 0) {
    comm.exchange(std::array{transfer(0, bytes)}, {});
    return {};
  }
  std::vector<std::string> all(sizes.size());
  all[0] = std::move(bytes);
  std::vector<Transfer> receives;
  for (int rank = 1; rank < comm.world_size(); ++rank) {
    all[rank].resize(sizes[rank]);
    receives.push_back(transfer(rank, all[rank]));
  }
  comm.exchange({}, receives);
  return all;
}

double total_loss(std::span<const PassResult> passes, Communicator& comm) {
  std::vector<double> terms;
  for (const PassResult& pass : passes) {
    if (pass.loss.defined()) terms.push_back(pass.loss.item<double>());
  }
  return exact_total(comm, terms);
}

double total_targets(std::span<const PassResult> passes, Communicator& comm) {
  std::vector<double> terms(passes.size());
  std::ranges::transform(passes, terms.begin(), &PassResult::targets);
  return exact_total(comm, terms);
}

}  // namespace

Engine::Engine(const v1::Job& job, const Workload& workload,
               const std::vector<Parameter>& parameters, v1::Environment environment,
               at::Device device, Communicator& host, Communicator& device_comm,
               const v1::Placement& placement)
    : job_(job),
      workload_(workload),
      data_digest_(workload.data_digest()),
      environment_(std::move(environment)),
      host_(host),
      device_comm_(device_comm, device),
      passes_timer_(device, "forward_backward"),
      update_timer_(device, "optimizer"),
      schedules_(schedules_of(job)),
      weights_(workload, parameters, job.resources().weights().starts_with("sharded"),
               expert_places(job, workload, host.world_size()), host.rank(),
               at::device(device).dtype(weight_type_of(job))),
      buffers_(workload.initial_buffers(), device) {
  if (workload.runs_users_code()) check_built_alike(workload, buffers_, host);
  const SessionSettings settings =
      session_settings(job, workload, placement, host.world_size(), hardware_of(environment_));
  session_ =
      std::make_unique<Session>(parameters, settings, device_comm_, weights_.of_session(), &host);
  lanes_ = std::make_unique<LaneRunner>(lanes_of(job).micro_batches, workload, weights_, *session_,
                                        device_comm_);
  if (const double flops = workload.flops(weights_.of_model()) * lanes_of(job).micro_batches;
      flops > 0)
    ms_at_peak_ = 1000 * flops / exact_total(host, std::array{peak_flops(job, device)});
}

// A parameter is left to the base only if it has been frozen ever since it was read from there.
void Engine::find_base(CheckpointReader* checkpoint) {
  if (checkpoint != nullptr && checkpoint->manifest().base_digest().empty()) return;
  base_digest_ = workload_.base_digest();
  std::map<std::string, int> numbers;
  for (int index = 0; const Parameter& parameter : session_->parameters()) {
    numbers[parameter.spec.name] = index++;
    if (!base_digest_.empty() && parameter.spec.frozen && parameter.route == Route::kFrozen)
      in_base_.insert(parameter.spec.name);
  }
  if (checkpoint == nullptr) return;
  check_base(checkpoint->manifest(), job_.model().from(), base_digest_);
  checkpoint->add_base([&](const std::string& name) -> RowIndex::Read {
    return std::bind_front(&Workload::initial_values, &workload_, numbers[name]);
  });
  for (const v1::SavedParameter& saved : checkpoint->manifest().parameters()) {
    if (!saved.in_base()) in_base_.erase(saved.name());
  }
}

void Engine::start_from_initial_values() {
  const std::vector<Parameter>& parameters = session_->parameters();
  RowIndex reordered;
  for (int index = 0; const Parameter& parameter : parameters) {
    reordered.add(fmt::format("{}/{}/0", kMaster.name, parameter.spec.name),
                  {parameter.rows, parameter.cols},
                  std::bind_front(&Workload::initial_values, &workload_, index++));
    reordered.reorder(parameter.spec.name, {}, parameter.order);
  }
  session_->start([&](int index, std::int64_t first, std::int64_t count) {
    return parameters[index].order.moves_elements()
               ? reordered.read(kMaster.name, parameters[index].spec.name, first, count)
               : workload_.initial_values(index, first, count);
  });
}

void Engine::start_from(StartingPoint& start) {
  find_base(start.checkpoint ? &*start.checkpoint : nullptr);
  if (!start.checkpoint) return start_from_initial_values();
  start.checkpoint->read_in_order_of(session_->parameters());
  const v1::Manifest& manifest = start.checkpoint->manifest();
  const std::int64_t size = job_.training().micro_batch_size();
  step_ = manifest.step();
  micro_batches_taken_ =
      job_.has_data() ? (manifest.data().samples_taken() + size - 1) / size : step_;
  session_->load(
      saved_parameters(manifest), start.checkpoint->rows(),
      start.is_origin ? std::optional(optimizer_settings(manifest.job())) : std::nullopt);
  if (manifest.has_buffers() && !buffers_.values().empty())
    buffers_.load(SafetensorsFile("", start.checkpoint->path() / manifest.buffers().name()));
  load_streams(*start.checkpoint, job_, workload_);
  if (start.is_origin) {
    origin_step_ = step_;
    return;
  }
  skipped_steps_ = manifest.skipped_steps();
  skipped_in_a_row_ = manifest.skipped_in_a_row();
  // Checksums cover the files. This covers the way from the files to the live state.
  const Snapshot loaded = snapshot();
  if (loaded.fingerprint(sum(host_, hash_rows(loaded.state))) != manifest.fingerprint()) {
    fail(ErrorKind::kDamaged,
         "the state loaded from step {} does not have that checkpoint's fingerprint", step_);
  }
}

bool Engine::is_measured(std::int64_t step) const {
  const std::int64_t every = job_.training().stats_every();
  const std::int64_t last = job_.training().steps();
  if (every == 0) return false;
  const auto stands_still = [&](const LrSchedule& schedule) { return schedule.at(last) == 0; };
  const bool ends_at_rate_0 = stands_still(schedules_.muon.value_or(schedules_.adam));
  return step % every == 0 || step == last || (step + 1 == last && ends_at_rate_0) ||
         (step - origin_step_ < every &&
          std::has_single_bit(static_cast<std::uint64_t>(step - origin_step_)));
}

StepState Engine::state(std::int64_t step) const {
  if (step == 0) return {.buffers = buffers_.values()};
  return {step, schedules_.muon ? schedules_.muon->at(step) : 0, schedules_.adam.at(step),
          is_measured(step), buffers_.values()};
}

std::int64_t Engine::next_micro_batch() const {
  if (!job_.has_data()) return micro_batches_taken_;
  const std::int64_t size = job_.training().micro_batch_size();
  return batch_start(job_, {0, micro_batches_taken_ * size}, 1) / size;
}

PassResult Engine::score_sample(std::int64_t micro_batch, std::int64_t sample) {
  PassResult found;
  lanes_->go_forward(micro_batch, state(step_ + 1),
                     [&](Pass& pass) { found = workload_.score_sample(pass, sample); });
  return found;
}

void Engine::with_weights(const std::function<void(Pass&)>& work) {
  lanes_->go_forward(0, state(step_), work);
  device_comm_.timer().reset();
}

double Engine::rehearse() {
  const PassResult found = lanes_->rehearse(0, state(std::max<std::int64_t>(1, step_)));
  device_comm_.timer().reset();
  return found.loss.item<double>();
}

Engine::Step Engine::train_step(bool measures) {
  const Stopwatch whole_step;
  DeviceTimer& talking = device_comm_.timer();
  for (DeviceTimer* timer : {&talking, &passes_timer_, &update_timer_}) timer->reset();
  ++step_;
  StepState now = state(step_);
  now.is_measured = now.is_measured || measures;
  StepExtras extras;
  extras.measure = now.is_measured;

  const std::int64_t first = next_micro_batch();
  std::vector<PassResult> results;
  passes_timer_.time([&] { results = lanes_->train(first, now); });
  const std::size_t talks_in_passes = talking.count();
  micro_batches_taken_ = first + lanes_of(job_).micro_batches;
  const double targets = total_targets(results, host_);
  // Without targets there is no loss, and the gradients are zeros or were recorded.
  if (targets > 0) extras.gradient_divisor = targets;

  const Rates rates{now.lr_muon, now.lr_adamw};
  const at::Device device = weights_.of_model().front().device();
  if (!device.is_cpu() && step_ < job_.training().steps())
    extras.while_device_works = [&] { lanes_->read_ahead(next_micro_batch()); };
  StepReport report;
  std::vector<ExpertLoads> loads;
  update_timer_.time([&] {
    extras.row_factors = workload_.row_factors(results, device, device_comm_);
    // The session's wait is the step's only one, and these arrive before it.
    for (PassResult& pass : results) pass.fetch_later();
    report = session_->step(rates, extras);
    loads = workload_.expert_loads(results, host_);
    if (!report.non_finite.empty()) return;
    workload_.balance(loads, now);
    if (workload_.runs_users_code())
      buffers_.end_step(results, first, lanes_of(job_).micro_batches, host_);
    if (workload_.has_after_step())
      lanes_->go_forward(first, now, [&](Pass& pass) { workload_.after_step(pass); });
  });

  Step result;
  v1::StepMetrics& metrics = result.metrics;
  metrics.set_step(step_);
  if (schedules_.muon) metrics.set_lr_muon(rates.muon);
  metrics.set_lr_adamw(rates.adam);
  add_report(report, result);
  add_loads(loads, now.is_measured, result);
  if (workload_.runs_users_code()) {
    for (const auto& [name, value] : mean_scalars(results, host_))
      (*metrics.mutable_scalars())[name] = value;
  }
  std::map<std::string, double> found = workload_.metrics(results, extras.measure, host_);
  found["loss"] = total_loss(results, host_) / targets;
  for (const auto& [name, value] : found) {
    const auto* field = v1::StepMetrics::descriptor()->FindFieldByName(name);
    TORCH_CHECK(field != nullptr, "a workload reports ", name, ", which is no metric");
    if (std::isfinite(value)) v1::StepMetrics::GetReflection()->SetDouble(&metrics, field, value);
  }

  for (const PassResult& result : results) metrics.set_data_ms(metrics.data_ms() + result.data_ms);
  const double own_ms = passes_timer_.milliseconds() - talking.milliseconds(talks_in_passes);
  metrics.set_forward_backward_ms(std::max(0.0, own_ms - metrics.data_ms()));
  metrics.set_optimizer_ms(update_timer_.milliseconds());
  metrics.set_communication_ms(talking.milliseconds());
  metrics.set_newton_schulz_ms(report.newton_schulz_ms);
  result.pass_microseconds.resize(host_.world_size());
  if (!results.empty())
    result.pass_microseconds[host_.rank()] = std::llround(1000 * own_ms) / std::ssize(results);
  result.pass_microseconds = sum(host_, result.pass_microseconds);
  metrics.set_step_ms(whole_step.milliseconds());
  if (targets > 0) metrics.set_tokens_per_second(targets / metrics.step_ms() * 1000);
  if (ms_at_peak_ > 0) metrics.set_mfu(ms_at_peak_ / metrics.step_ms());
  return result;
}

void Engine::add_report(const StepReport& report, Step& step) {
  const std::vector<Parameter>& parameters = session_->parameters();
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
    row.set_route(word_of(parameters[health.parameter].route));
    row.set_gradient_rms(health.gradient_rms);
    row.set_update_rms(health.update_rms);
    row.set_weight_rms(health.weight_rms);
    if (health.weight_rms > 0) row.set_update_ratio(health.update_rms / health.weight_rms);
    row.set_effective_lr(health.effective_lr);
    if (health.damping) row.set_magma_damping(*health.damping);
    if (!health.singular_values) continue;
    row.set_min_singular_value(health.singular_values->first);
    row.set_max_singular_value(health.singular_values->second);
  }
}

void Engine::add_loads(const std::vector<ExpertLoads>& loads, bool is_measured, Step& step) const {
  auto& scalars = *step.metrics.mutable_scalars();
  for (const auto& [router, counts] : loads) {
    const auto total = static_cast<double>(std::reduce(counts.begin(), counts.end()));
    const double load = static_cast<double>(std::ranges::max(counts) * std::ssize(counts)) / total;
    const std::int64_t idle = std::ranges::count(counts, 0);
    scalars["expert_load"] = std::max(scalars["expert_load"], load);
    scalars["idle_experts"] += static_cast<double>(idle);
    if (!is_measured) continue;
    const Parameter& parameter = session_->parameters()[router];
    const auto found =
        std::ranges::find(step.parameters, parameter.spec.name, &v1::ParameterStats::name);
    // A frozen router has no row yet.
    v1::ParameterStats& row =
        found != step.parameters.end() ? *found : step.parameters.emplace_back();
    row.set_step(step_);
    row.set_name(parameter.spec.name);
    row.set_route(word_of(parameter.route));
    row.set_expert_load(load);
    row.set_idle_experts(idle);
  }
}

std::optional<v1::Evaluation> Engine::evaluate(const std::function<bool()>& interrupted) {
  return evaluate_loaded(interrupted, /*is_of_average=*/false);
}

std::optional<v1::Evaluation> Engine::evaluate_loaded(const std::function<bool()>& interrupted,
                                                      bool is_of_average) {
  std::optional<v1::Evaluation> found = validate(interrupted);
  if (!found || !workload_.judges()) return found;
  const std::vector<std::string> collected = gather_on_first(host_, workload_.take_collected());
  Judgement judgement;
  with_weights([&](Pass& pass) {
    if (host_.rank() == 0) judgement = workload_.judge(pass, collected, is_of_average);
  });
  for (const auto& [name, value] : judgement.numbers) {
    if (std::isfinite(value)) (*found->mutable_scalars())["val_" + name] = value;
  }
  for (const auto& [name, text] : judgement.texts) {
    v1::TextSamples::Text& sample = *found->add_samples();
    sample.set_name(name);
    sample.set_text(text);
  }
  return found;
}

std::optional<v1::Evaluation> Engine::validate(const std::function<bool()>& interrupted) {
  constexpr std::int64_t kRoundsBetweenChecks = 4;
  std::vector<PassResult> results;
  for (std::int64_t round = 0; round * host_.world_size() < workload_.validation_batches();
       ++round) {
    if (round > 0 && round % kRoundsBetweenChecks == 0 && interrupted()) return std::nullopt;
    PassResult& outcome = results.emplace_back(
        lanes_->validate(round * host_.world_size() + host_.rank(), state(step_)));
    // This waits for the device, so that the host cannot run a whole validation set ahead.
    if (outcome.loss.defined()) outcome.loss = outcome.loss.cpu();
    device_comm_.timer().reset();
  }
  v1::Evaluation found;
  found.set_step(step_);
  for (const auto& [name, value] : mean_scalars(results, host_))
    (*found.mutable_scalars())["val_" + name] = value;
  // The device's communicator throws once it has aborted, after which these results are worthless.
  found.set_targets(total_targets(results, device_comm_));
  if (const double loss = total_loss(results, host_) / found.targets(); std::isfinite(loss))
    found.set_val_loss(loss);
  return found;
}

std::optional<v1::Evaluation> Engine::evaluate_average(const std::function<bool()>& interrupted) {
  session_->swap_average();
  std::optional<v1::Evaluation> found = evaluate_loaded(interrupted, /*is_of_average=*/true);
  session_->swap_average();
  return found;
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
  position.set_model_config(workload_.model_config());
  const auto add_scheduler = [&](const char* group, const LrSchedule& schedule) {
    v1::SchedulerState& state = *position.add_schedulers();
    state.set_group(group);
    state.set_steps_taken(step_);
    if (step_ > 0) state.set_last_lr(schedule.at(step_));
  };
  if (schedules_.muon) add_scheduler("muon", *schedules_.muon);
  add_scheduler("adamw", schedules_.adam);
  Snapshot snapshot(std::move(position), session_->snapshot());
  for (StateRows& rows : snapshot.state.rows) {
    // The session takes frozen weights for constant, and has not copied them.
    const bool is_frozen = session_->parameters()[rows.parameter].route == Route::kFrozen;
    if (is_frozen && workload_.has_after_step()) rows.values = rows.values.clone();
  }
  snapshot.buffers = buffers_.save();
  if (workload_.has_streams()) {
    for (const std::string& part :
         gather_on_first(host_, workload_.save_streams(host_.rank() == 0)))
      snapshot.streams += part;
  }
  for (int index = 0; const ParameterSpec& spec : workload_.parameters()) {
    v1::SavedParameter& saved = *snapshot.manifest.mutable_parameters(index++);
    saved.mutable_aliases()->Assign(spec.aliases.begin(), spec.aliases.end());
    saved.set_in_base(in_base_.contains(spec.name));
  }
  if (!in_base_.empty()) snapshot.manifest.set_base_digest(base_digest_);
  return snapshot;
}

}  // namespace muond
