#include "server/runs/store/run_state.h"

#include <fmt/format.h>
#include <google/protobuf/util/time_util.h>

#include <algorithm>
#include <cmath>

#include "common/formats/experiment.h"
#include "core/base/wording.h"
#include "server/slurm/slurm_request.h"

namespace muond {
namespace {

constexpr int kMostWarnings = 100;
// The waits between this many add up to an hour, which docs/cluster.md states.
constexpr int kMostSetbacks = 126;

void apply_progress(v1::StoredRun& record, const v1::Progress& progress) {
  v1::Run& run = *record.mutable_run();
  const v1::StepMetrics& row = progress.metrics();
  if (progress.step() < run.step()) {
    run.clear_val_loss();
    run.clear_scalars();
  }
  for (const auto& [name, value] : progress.scalars()) (*run.mutable_scalars())[name] = value;
  run.set_step(progress.step());
  row.has_loss() ? run.set_loss(row.loss()) : run.clear_loss();
  if (row.has_lr_muon()) run.set_lr_muon(row.lr_muon());
  if (row.has_lr_adamw()) run.set_lr_adamw(row.lr_adamw());
  if (row.has_tokens_per_second()) run.set_tokens_per_second(row.tokens_per_second());
  run.set_skipped_steps(row.skipped_steps());
  if (progress.has_val_loss()) run.set_val_loss(progress.val_loss());
  run.clear_best();
  if (progress.has_best()) *run.mutable_best() = progress.best();
  if (progress.has_seconds_left()) run.set_seconds_left(progress.seconds_left());
  if (progress.has_checkpoint()) apply_checkpoint(record, progress.checkpoint());
  *run.mutable_environment() = progress.environment();
  for (const std::string& warning : progress.warnings()) add_warning(run, warning);
}

}  // namespace

void add_warning(v1::Run& run, const std::string& warning) {
  if (std::ranges::count(run.warnings(), warning) > 0) return;
  if (run.warnings_size() == kMostWarnings) run.mutable_warnings()->DeleteSubrange(0, 1);
  run.add_warnings(warning);
}

void add_placement_warning(v1::StoredRun& record, const std::string& warning) {
  add_warning(*record.mutable_run(), warning);
  if (std::ranges::count(record.placement_warnings(), warning) == 0)
    record.add_placement_warnings(warning);
}

void take_plan(v1::StoredRun& record, const v1::Plan& plan) {
  v1::Run& run = *record.mutable_run();
  const bool has_same_ranks = run.job().resources().ranks() == plan.job().resources().ranks();
  const v1::Job& job = *run.mutable_job() = plan.job();
  run.set_name(job.name());
  run.set_priority(job.priority());
  *run.mutable_labels() = job.labels();
  run.set_steps(job.training().steps());
  set_peak_rates(run);
  record.set_partial_sums(plan.placement().partial_sums());
  // A run that has trained without the request goes on without it.
  if (record.attempts() == 0 || record.slurm_rank_bytes() > 0)
    record.set_slurm_rank_bytes(
        std::max(rank_bytes_to_ask_for(plan), has_same_ranks ? record.slurm_rank_bytes() : 0));

  auto& warnings = *run.mutable_warnings();
  for (const std::string& outdated : record.placement_warnings()) {
    warnings.erase(std::remove(warnings.begin(), warnings.end(), outdated), warnings.end());
  }
  *record.mutable_placement_warnings() = plan.placement_notes();
  for (const std::string& note : plan.notes()) add_warning(run, note);
}

void settle(v1::StoredRun& record, v1::Run::State state) {
  v1::Run& run = *record.mutable_run();
  record.clear_launch();
  run.set_state(state);
  if (!run.workers().empty()) run.mutable_last_workers()->Swap(run.mutable_workers());
  run.clear_workers();
  run.clear_waiting_reason();
  run.clear_seconds_left();
  run.clear_ended_at();
  if (state != v1::Run::queued && state != v1::Run::paused) {
    *run.mutable_ended_at() = google::protobuf::util::TimeUtil::GetCurrentTime();
  }
}

void pause_in_copy(v1::StoredRun& record, const std::string& original) {
  settle(record, v1::Run::paused);
  record.set_is_paused_copy(true);
  add_warning(
      *record.mutable_run(),
      fmt::format("paused here, since this is a copy of a run that was live in {}", original));
}

void apply_waiting(v1::StoredRun& record, const std::string& reason) {
  v1::Run& run = *record.mutable_run();
  if (record.launch().slurm_job() != 0) run.set_slurm_job(record.launch().slurm_job());
  if (run.state() == v1::Run::queued && reason.empty()) run.set_state(v1::Run::starting);
  run.set_waiting_reason(reason);
}

void apply_checkpoint(v1::StoredRun& record, const v1::Checkpoint& checkpoint) {
  record.mutable_run()->set_fingerprint(checkpoint.fingerprint());
  if (record.has_saved_step() && checkpoint.step() <= record.saved_step()) return;
  record.set_saved_step(checkpoint.step());
  record.set_restarts_used(0);
  record.mutable_run()->set_setbacks(0);
}

double back_off_seconds(const v1::StoredRun& record) {
  constexpr double kFirstSeconds = 0.25;
  constexpr double kLongestSeconds = 30;
  // The first restart after a crash is at once.
  const int doublings =
      record.run().setbacks() > 0 ? record.run().setbacks() : record.restarts_used() - 1;
  return doublings <= 0 ? 0 : std::min(kLongestSeconds, kFirstSeconds * std::exp2(doublings));
}

bool apply_report(v1::StoredRun& record, const v1::RankReport& report) {
  v1::Run& run = *record.mutable_run();
  auto& workers = *run.mutable_workers();
  const int rank = report.worker().rank();
  const auto known = std::ranges::find(workers, rank, &v1::Worker::rank);
  if (known != workers.end()) {
    *known = report.worker();
  } else {
    *workers.Add() = report.worker();
    std::sort(workers.begin(), workers.end(),
              [](const v1::Worker& a, const v1::Worker& b) { return a.rank() < b.rank(); });
  }
  const bool has_failed = report.has_failure() && !record.launch().has_failure();
  if (has_failed) *record.mutable_launch()->mutable_failure() = report.failure();
  if (!report.has_progress()) return has_failed;

  const int warnings = run.warnings_size();
  const std::string fingerprint = run.fingerprint();
  const bool has_started = run.state() == v1::Run::starting;
  apply_progress(record, report.progress());
  if (has_started) run.set_state(v1::Run::running);
  return has_failed || has_started || fingerprint != run.fingerprint() ||
         warnings != run.warnings_size();
}

void apply_outcome(v1::StoredRun& record, const v1::Progress& outcome) {
  v1::Run& run = *record.mutable_run();
  apply_progress(record, outcome);
  run.set_setbacks(0);
  const v1::Launch::Stop stop = record.launch().stop();
  const bool reached_its_pause = run.has_until_step() && run.step() >= run.until_step();
  if (outcome.outcome() == v1::Run::succeeded) {
    settle(record, v1::Run::succeeded);
  } else if (stop == v1::Launch::STOP_CANCEL) {
    settle(record, v1::Run::cancelled);
  } else if (stop == v1::Launch::STOP_PAUSE || reached_its_pause) {
    settle(record, v1::Run::paused);
  } else {
    std::string_view cause = "gave way to a higher priority";
    if (record.launch().grows()) cause = "a lost host has returned, so the run takes more ranks";
    if (stop != v1::Launch::STOP_PREEMPT) {
      cause = record.launch().has_slurm_job() ? "requeued slurm.save_seconds before the time limit"
                                              : "requeued on SIGUSR2";
    }
    add_warning(run, fmt::format("{} at step {}", cause, run.step()));
    settle(record, v1::Run::queued);
  }
}

void apply_failure(v1::StoredRun& record, const v1::Failure& failure) {
  v1::Run& run = *record.mutable_run();
  const v1::Launch::Stop stop = record.launch().stop();
  const int most_restarts = run.job().resources().max_restarts();
  if (stop == v1::Launch::STOP_CANCEL) {
    settle(record, v1::Run::cancelled);
  } else if (!failure.retry()) {
    run.set_error(failure.message());
    run.set_traceback(failure.traceback());
    settle(record, v1::Run::failed);
  } else if (stop == v1::Launch::STOP_PAUSE) {
    add_warning(run, "paused at its last checkpoint, not at a new one: " + failure.message());
    settle(record, v1::Run::paused);
  } else if (failure.preempted()) {
    if (failure.cause() == v1::Failure::REFUSED) record.clear_slurm_rank_bytes();
    if (failure.cause() == v1::Failure::OUT_OF_MEMORY)
      record.set_slurm_rank_bytes(2 * record.slurm_rank_bytes());
    add_warning(run, failure.message());
    settle(record, v1::Run::queued);
  } else if (failure.cause() == v1::Failure::UNREACHABLE && run.setbacks() >= kMostSetbacks) {
    run.set_error(failure.message() + "; gave up after an hour, and `muonctl resume` tries again");
    settle(record, v1::Run::failed);
  } else if (failure.cause() == v1::Failure::UNREACHABLE) {
    // Later ones are shown as the reason for waiting, and would crowd out other warnings.
    if (run.setbacks() == 0) add_warning(run, "had to wait: " + failure.message());
    run.set_setbacks(run.setbacks() + 1);
    settle(record, v1::Run::queued);
  } else if (record.restarts_used() >= most_restarts) {
    run.set_error(fmt::format("{}; gave up after {} (resources.max_restarts)", failure.message(),
                              counted(most_restarts, "restart")));
    settle(record, v1::Run::failed);
  } else {
    record.set_restarts_used(record.restarts_used() + 1);
    run.set_setbacks(0);
    run.set_restarts(run.restarts() + 1);
    add_warning(run, fmt::format("restart {}: {}", run.restarts(), failure.message()));
    settle(record, v1::Run::queued);
  }
}

}  // namespace muond
