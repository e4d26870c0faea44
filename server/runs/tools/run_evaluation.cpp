#include "server/runs/tools/run_evaluation.h"

#include "common/formats/experiment.h"
#include "common/process/nvidia_driver.h"
#include "server/runs/store/run_checkpoints.h"

namespace muond {

bool leave_busy_gpus(v1::Job& job, const v1::Slots& slots) {
  if (job.resources().device() != "cuda" || (slots.gpus_in_use() == 0 && has_nvidia_driver()))
    return false;
  job.mutable_resources()->set_device("cpu");
  job.mutable_training()->clear_optimizer_cpu_offload();
  return true;
}

v1::Evaluation evaluate_run(const v1::EvaluateRunRequest& request, const v1::Run& run,
                            const v1::Slots& slots, const DaemonHome& home,
                            const Admission& admission, const ModelHelper& helper) {
  const RunFolder folder(run.run_dir());
  WrittenJob written{run.job(), Origins("the job of run " + run.id())};
  v1::Job& job = written.job;
  if (!job.has_data()) fail(ErrorKind::kInvalid, "a replay model has no data to be scored on");
  const bool has_own_data = std::ranges::any_of(
      request.overrides().set(),
      [](const auto& assignment) { return assignment.starts_with("data.validation="); });
  if (has_own_data) {
    job.mutable_data()->clear_validation_fraction();
    for (v1::Source& source : *job.mutable_data()->mutable_mixture()) source.clear_validation();
  } else if (sets_key(request.overrides(), "data.validation_fraction")) {
    job.mutable_data()->clear_validation();
  }
  written.apply(request.overrides());
  std::vector<std::string> notes;
  if (!sets_key(request.overrides(), "resources.device") && leave_busy_gpus(job, slots)) {
    notes.emplace_back(
        "scored on the CPU, since the daemon's host has no GPU that is sure to be free");
  }

  Preparer preparer(admission, helper, {.run = &run, .overrides = request.overrides()});
  preparer.download(written);
  ResolvedJob resolved = admission.resolve(written);
  v1::Data& data = *resolved.job.mutable_data();
  if (!data.validation().empty() && data.has_sequence_length() &&
      (has_own_data || data.mixture().empty())) {
    data.clear_train();
    data.clear_mixture();
  }
  preparer.tokenize(resolved);

  const ScratchFolder scratch(home);
  std::optional<fs::path> checkpoint;
  if (!request.has_step() || request.step() != 0) {
    borrow_checkpoint(folder, request.has_step() ? std::optional(request.step()) : std::nullopt,
                      checkpoint.emplace(scratch / "checkpoint"), notes);
  }
  for (const v1::Tokenized& now : resolved.job.data().tokenized()) {
    const auto& before = run.job().data().tokenized();
    const auto then = std::ranges::find(before, now.source(), &v1::Tokenized::source);
    if (then == before.end() || !then->has_files_digest() ||
        then->files_digest() == now.files_digest() ||
        asks_for_other(request.overrides(), now.source()))
      continue;
    fail(ErrorKind::kInvalid,
         "the files of {0} have changed since run {1} was submitted; put them back, or take them "
         "as they are by naming {0} in --set",
         now.source(), run.id());
  }
  // A checkpoint vouches for its base, and the run's record of its files for the rest.
  const v1::Inputs unchanged =
      inputs_under(read_inputs(folder.inputs()), [&](const std::string& key) {
        return !asks_for_other(request.overrides(), key) && (key != "model.from" || !checkpoint) &&
               std::ranges::count(resolved.remade_sources, key) == 0;
      });
  v1::Evaluation found = helper.evaluate(resolved, folder, checkpoint, request.ema(), unchanged);
  for (const std::string& key : resolved.remade_sources)
    notes.push_back(fmt::format("the tokens of {} had gone, and were made again", key));
  if (request.ema()) notes.emplace_back("these are the results of the average of the weights");
  for (const std::string& note : notes) found.add_notes(note);
  return found;
}

}  // namespace muond
