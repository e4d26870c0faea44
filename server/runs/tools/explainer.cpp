#include "server/runs/tools/explainer.h"

#include "common/formats/checkpoint_folder.h"
#include "common/formats/data_position.h"
#include "common/formats/metrics_file.h"
#include "common/judging/diagnosis.h"
#include "server/launch/caller.h"
#include "server/runs/intake/preparer.h"
#include "server/runs/store/run_checkpoints.h"
#include "server/runs/tools/run_evaluation.h"

namespace muond {
namespace {

void diagnose(const v1::Run& run, v1::Explanation& found) {
  constexpr int kMostOfACause = 10;
  Diagnosis diagnosis(run.job());
  diagnosis.read(RunFolder(run.run_dir()), INT64_MAX, [](std::int64_t) {
    Caller::check();
    return true;
  });
  std::map<std::string, int> counts;
  for (const Finding& finding : diagnosis.verdict()) {
    if (++counts[finding.cause()] <= kMostOfACause) *found.add_findings() = finding;
  }
  for (const auto& [cause, count] : counts) {
    if (count > kMostOfACause)
      found.add_notes(fmt::format("{} more findings are of a {}", count - kMostOfACause, cause));
  }
  if (!run.error().empty()) found.add_notes("the run failed: " + run.error());
  if (run.job().training().stats_every() == 0)
    found.add_notes("training.stats_every is 0, so nothing is known of the updates and the logits");
}

void check_step(const v1::Run& run, std::int64_t step) {
  if (!run.job().has_data()) fail(ErrorKind::kInvalid, "a replay model has no samples");
  if (step < 1 || step > run.steps())
    fail(ErrorKind::kInvalid, "--step takes 1 to {} for run {}", run.steps(), run.id());
  if (step > run.forked_from().step()) return;
  fail(ErrorKind::kInvalid,
       "run {} starts after step {}; the steps up to there are those of run {}", run.id(),
       run.forked_from().step(), run.forked_from().run());
}

// One process does the work of all ranks.
double expected_seconds(const v1::Run& run, std::int64_t from, std::int64_t step) {
  constexpr std::int64_t kRows = 20;
  std::vector<double> times;
  for (const v1::StepMetrics& row :
       read_metrics(RunFolder(run.run_dir()).metrics(), step - kRows, kRows))
    times.push_back(row.step_ms() / 1000);
  // Scoring the samples takes about as long as a step.
  const auto steps = static_cast<double>(step - from + 1);
  const int ranks = std::min(run.job().resources().ranks(), run.job().training().lanes());
  return times.empty() ? 0 : median(times) * steps * ranks;
}

bool has_streams(const RunFolder& folder) {
  try {
    const std::vector<std::int64_t> steps = checkpoint_steps(folder.checkpoints());
    const fs::path newest =
        steps.empty() ? folder.origin() : checkpoint_path(folder.checkpoints(), steps.front());
    return fs::exists(newest) && read_manifest(newest).has_streams();
  } catch (const Error&) {
    return true;  // `borrow_before` passes over what is damaged.
  }
}

void compare_with_log(v1::Explanation& found) {
  v1::Explanation::Recomputed& again = *found.mutable_recomputed();
  again.set_matches(again.has_loss() == found.has_logged_loss() &&
                    again.loss() == found.logged_loss());
  if (again.matches()) return;
  found.add_notes(again.has_loss() && found.has_logged_loss()
                      ? fmt::format("the recomputed loss is {:.3g} off the logged one",
                                    again.loss() - found.logged_loss())
                      : "only one of the recomputed and the logged loss is finite");
}

}  // namespace

v1::Job Explainer::job_for_helper(const v1::Run& run, bool recomputes,
                                  std::vector<std::string>& notes) const {
  WrittenJob written{run.job(), Origins("the job of run " + run.id())};
  Preparer preparer(admission_, helper_, {.run = &run});
  preparer.fetch_data(written);
  ResolvedJob resolved{written.job, written.origins};
  v1::Job& job = resolved.job;
  const auto has_gone = [](const v1::Tokenized& tokens) { return !fs::exists(tokens.folder()); };
  if (std::ranges::any_of(job.data().tokenized(), has_gone)) preparer.tokenize(resolved);
  v1::Resources& resources = *job.mutable_resources();
  const bool had_several = resources.ranks() > 1;
  resources.set_ranks(1);
  resources.set_weights("replicated");
  resources.clear_min_ranks();
  resources.clear_expert_ranks();
  resources.clear_partial_sums();
  if (!recomputes) {
    resources.set_device(job.model().type() == "exported" ? resources.device() : "cpu");
    return job;
  }
  if (leave_busy_gpus(job, supervisor_.status().slots()))
    notes.emplace_back("recomputed on the CPU, since no GPU here is sure to be free");
  if (had_several) admission_.check_memory(helper_.plan_copy(resolved, run), resolved.origins);
  return job;
}

v1::Explanation Explainer::explain(
    const v1::ExplainRunRequest& request,
    const std::function<void(const v1::Explanation&)>& announce) const {
  const v1::Run run = supervisor_.get(request.run()).run();
  const RunFolder folder(run.run_dir());
  v1::Explanation found;
  found.set_run(run.id());
  if (!request.has_step()) {
    if (request.recompute()) fail(ErrorKind::kInvalid, "--recompute needs --step");
    diagnose(run, found);
    return found;
  }
  const std::int64_t step = request.step();
  check_step(run, step);
  found.set_step(step);
  const std::optional<v1::StepMetrics> row = row_at(folder.metrics(), step);
  if (row && row->has_loss()) found.set_logged_loss(row->loss());
  if (request.recompute() && !row)
    fail(ErrorKind::kRefused, "run {} has no row for step {} to check against", run.id(), step);

  const ScratchFolder scratch(home_);
  std::vector<std::string> notes;
  v1::HelperRequest::Explain work;
  std::optional<v1::Manifest> start;
  if (request.recompute() || has_streams(folder))
    start = borrow_before(folder, step, scratch / "checkpoint", notes);
  if (start) {
    work.set_checkpoint(scratch / "checkpoint");
    work.set_is_origin(run.has_forked_from() && start->step() == run.forked_from().step());
  } else if (run.has_forked_from()) {
    start = read_manifest(folder.origin());
  }
  const DataPlace from = start ? DataPlace::of(*start) : DataPlace();
  if (request.recompute()) {
    found.mutable_recomputed()->set_from_step(from.step);
    found.mutable_recomputed()->set_expected_seconds(expected_seconds(run, from.step, step));
    if (announce) announce(found);
  }
  *work.mutable_job() = job_for_helper(run, request.recompute(), notes);
  work.set_run_dir(run.run_dir());
  work.set_step(step);
  work.set_first_sample(batch_start(run.job(), from, step));
  work.set_recomputes(request.recompute());
  *work.mutable_environment() = run.environment();
  for (const std::string& note : notes) found.add_notes(note);
  found.MergeFrom(helper_.explain(work));
  if (request.recompute()) compare_with_log(found);
  return found;
}

}  // namespace muond
