#include "server/runs/intake/intake.h"

#include <fmt/ranges.h>
#include <google/protobuf/util/time_util.h>

#include "common/formats/checkpoint_folder.h"
#include "common/formats/data_position.h"
#include "common/formats/experiment.h"
#include "common/formats/json.h"
#include "common/process/secrets.h"
#include "server/launch/caller.h"
#include "server/runs/intake/request_record.h"
#include "server/runs/store/model_files.h"
#include "server/runs/store/named_links.h"
#include "server/runs/store/run_checkpoints.h"
#include "server/runs/store/run_state.h"
#include "server/runs/tools/sweep_ranking.h"

namespace muond {
namespace {

template <typename Request>
void set_until(v1::Run& run, const Request& request) {
  if (request.until_step() < 0) fail(ErrorKind::kInvalid, "--until takes a step from 0 on");
  request.has_until_step() ? run.set_until_step(request.until_step()) : run.clear_until_step();
}

template <typename Request>
void check_until(const Request& request, std::int64_t start) {
  if (!request.has_until_step() || request.until_step() >= start) return;
  fail(ErrorKind::kInvalid,
       "--until {} is before the checkpoint's step, {}; `muonctl fork --step N` goes back",
       request.until_step(), start);
}

template <typename Request>
v1::StoredRun new_record(const Request& request) {
  v1::StoredRun record = record_of_request(request);
  set_until(*record.mutable_run(), request);
  return record;
}

[[noreturn]] void refuse_changed_config(const v1::Run& run, const std::vector<std::string>& keys) {
  fail(ErrorKind::kInvalid,
       "{0}/config.json has changed since run {1} was submitted, and would change {2}; put it "
       "back, or take it as it is with `muonctl fork {1} --set model.from={0}`",
       run.job().model().from(), run.id(), fmt::join(keys, ", "));
}

// A fork resolves its parent's job as it was written, and so reads the model's config again.
void check_config_unchanged(const v1::StoredRun& parent, const v1::Overrides& overrides) {
  const v1::Job& recorded = parent.run().job();
  if (!recorded.model().has_from() || sets_key(overrides, "model.from")) return;
  const ResolvedJob now =
      resolve_job({parent.written_job(), Origins("the job of run " + parent.run().id())},
                  recorded.resources().device() == "cuda");
  std::vector<std::string> keys = changed_model_keys(recorded.model(), now.job.model());
  std::erase_if(keys, std::bind_front(sets_key, overrides));
  if (!keys.empty()) refuse_changed_config(parent.run(), keys);
}

// Links the checkpoint that a fork starts from to `destination`, and gives `written` the samples to
// pass over. A fork that must start before the first checkpoint has none.
std::optional<v1::Manifest> borrow_origin(const v1::ForkRunRequest& request, const v1::Run& parent,
                                          WrittenJob& written, const fs::path& destination,
                                          std::vector<std::string>& warnings) {
  const RunFolder parents(parent.run_dir());
  const auto skips = steps_to_skip(written.job.data(), written.origins);
  const std::optional<v1::Manifest> origin =
      skips.empty() || request.has_step()
          ? borrow_checkpoint(parents,
                              request.has_step() ? std::optional(request.step()) : std::nullopt,
                              destination, warnings)
          : borrow_before(parents, skips.front().first, destination, warnings);
  const DataPlace from = origin ? DataPlace::of(*origin) : DataPlace();
  if (!skips.empty() && skips.front().first <= from.step) {
    written.origins.refuse("data.skip_steps", "has {}, and the fork starts after step {}",
                           skips.front().first, from.step);
  }
  if (!origin) {
    warnings.push_back(
        fmt::format("run {} has no checkpoint before step {}, so this one trains from the start",
                    parent.id(), skips.front().first));
  }
  if (!skips.empty() || !parent.job().data().skipped_samples().empty())
    set_skipped_samples(*written.job.mutable_data(), parent.job(), from);
  return origin;
}

void write_job(const RunFolder& folder, const v1::Plan& plan, const v1::Inputs& inputs) {
  write_inputs(folder.inputs(), inputs);
  replace_file(folder.job(), to_json(plan.job(), 2) + "\n");
  replace_file(folder.plan(), to_json(plan) + "\n");
}

// Says what has changed in the words of the job, in which tokens in the cache have no name.
std::optional<std::string> changed_data(const v1::Inputs& recorded, const v1::Inputs& now,
                                        const ResolvedJob& resolved) {
  const auto is_bound = [&](const std::string& key) {
    return std::ranges::count(resolved.remade_sources, key) == 0;
  };
  std::optional<std::string> change =
      changed_input(inputs_under(recorded, is_bound), inputs_under(now, is_bound));
  for (const v1::Tokenized& cached : resolved.job.data().tokenized()) {
    if (change && change->starts_with(cached.folder()))
      return cached.source() + " gives other tokens, through its files or data.tokenizer";
  }
  for (const v1::Download& download : resolved.job.data().downloads()) {
    if (change && change->starts_with(fs::path(download.path()).parent_path().native()))
      return download.url() + " has other contents";
  }
  return change;
}

}  // namespace

Intake::Intake(DaemonHome home, const Admission& admission, RunStore& store, Supervisor& supervisor,
               const ModelHelper& helper)
    : home_(std::move(home)),
      admission_(admission),
      store_(store),
      supervisor_(supervisor),
      helper_(helper) {}

v1::Job Intake::resolve(const v1::JobSource& source) const {
  WrittenJob written = WrittenJob::read(source);
  const ResolvedJob resolved = Preparer(admission_, helper_).prepare(written);
  return resolved.probes_loss ? helper_.plan(resolved).job() : resolved.job;
}

v1::Plan Intake::plan(const v1::JobSource& source) const {
  WrittenJob written = WrittenJob::read(source);
  ResolvedJob resolved = Preparer(admission_, helper_).prepare(written);
  if (source.ranks_per_host() > 0) {
    const std::vector<int> ranks =
        fill_hosts(resolved.job.resources().ranks(), source.ranks_per_host());
    resolved.placement.mutable_ranks_by_host()->Assign(ranks.begin(), ranks.end());
  }
  v1::Plan plan = helper_.plan(resolved);
  admission_.add_notes(resolved, plan);
  return plan;
}

v1::Plan Intake::admit(const ResolvedJob& resolved, v1::Inputs& inputs, const RunFolder& folder,
                       const ModelHelper::Start& start) const {
  admission_.check_ranks(resolved);
  v1::Plan plan = helper_.admit(resolved, inputs, folder.code(), start);
  admission_.check_memory(plan, resolved.origins);
  admission_.add_notes(resolved, plan);
  return plan;
}

std::optional<v1::Run> Intake::repeated(const v1::StoredRun& record) const {
  const std::optional<v1::StoredRun> earlier =
      once_unlocked([&] { return store_.find_request(record.request_id()); });
  if (!earlier) return std::nullopt;
  if (earlier->request_digest() != record.request_digest()) {
    fail(ErrorKind::kRefused,
         "request id {} was used for run {}, with another job; choose a new id",
         record.request_id(), earlier->run().id());
  }
  return supervisor_.get(earlier->run().id()).run();
}

v1::Run Intake::create(const std::vector<Admitted>& runs) {
  std::vector<v1::StoredRun> records;
  const auto remove_folders = [&] {
    for (const v1::StoredRun& made : records) fs::remove_all(home_.runs() / made.run().id());
  };
  try {
    // The folders come first. After a crash, a folder without a record only wastes space, while a
    // record without a folder would be a run that cannot start.
    for (const Admitted& admitted : runs) {
      Caller::check();
      v1::StoredRun& record = records.emplace_back(admitted.record);
      v1::Run& run = *record.mutable_run();
      run.set_id(random_hex(6));
      *run.mutable_created_at() = google::protobuf::util::TimeUtil::GetCurrentTime();
      take_plan(record, admitted.plan);
      record.set_data_digest(admitted.plan.data_digest());
      make_directories(admitted.folder);
      write_job(RunFolder(admitted.folder), admitted.plan, admitted.inputs);
      rename_durably(admitted.folder, home_.runs() / run.id());
    }
    Caller::check();
    v1::Run added = supervisor_.add_all(records).run();
    if (added.id() == records.front().run().id()) {
      for (const v1::StoredRun& made : records) add_named_link(home_, made.run());
      return added;
    }
  } catch (const std::exception&) {
    remove_folders();
    throw;
  }
  remove_folders();
  if (std::optional<v1::Run> earlier = repeated(records.front())) return *earlier;
  fail(ErrorKind::kRefused, "the run of request id {} has just been deleted",
       records.front().request_id());
}

v1::Run Intake::submit(const v1::SubmitRunRequest& request) {
  v1::StoredRun record = new_record(request);
  if (std::optional<v1::Run> earlier = repeated(record)) return *earlier;
  WrittenJob written = WrittenJob::read(request.job());
  // The job.json of a sweep's run has the label, and one who submits it again means another run.
  if (const auto label = written.job.labels().find(kSweepLabel);
      label != written.job.labels().end() && !sets_key(request.job().overrides(), "labels") &&
      is_a_sweep(label->second, supervisor_))
    written.job.mutable_labels()->erase(kSweepLabel);
  const ResolvedJob resolved = Preparer(admission_, helper_).prepare(written);
  *record.mutable_written_job() = written.job;
  v1::Inputs inputs;
  const ScratchFolder scratch(home_);
  const RunFolder folder(scratch / "run");
  const v1::Plan plan = admit(resolved, inputs, folder);
  keep_model_files(resolved.job, folder);
  return create({{std::move(record), plan, inputs, folder.root()}});
}

v1::Run Intake::resume(const v1::ResumeRunRequest& request) {
  const v1::StoredRun before = supervisor_.get(request.run());
  const v1::Run& run = before.run();
  const RunFolder folder(run.run_dir());
  if (is_live(run.state())) {
    fail(ErrorKind::kRefused, "run {} is {}; only a paused, failed or cancelled run can resume",
         run.id(), v1::Run::State_Name(run.state()));
  }

  // The overrides go on the resolved job, so that a later version's defaults cannot change the
  // experiment.
  WrittenJob changed{run.job(), Origins(folder.job())};
  changed.apply(request.overrides());
  if (!same_experiment(changed.job, run.job())) {
    fail(ErrorKind::kInvalid,
         "resume goes on with the same experiment, and `--set {0}` would change it; `muonctl fork "
         "{1} --set {0}` starts a new run from this one's checkpoint",
         fmt::join(request.overrides().set(), " --set "), run.id());
  }
  const std::optional<std::int64_t> newest = newest_good_step(folder);
  if (!newest && before.has_saved_step() && fs::exists(fs::symlink_status(folder.checkpoints()))) {
    fail(ErrorKind::kDamaged,
         "run {} has saved, but its checkpoints have gone; restore one, or remove {} to train "
         "again from the start",
         run.id(), folder.checkpoints().string());
  }
  const std::int64_t start = newest.value_or(run.forked_from().step());
  if (run.state() == v1::Run::succeeded && start == run.steps()) {
    fail(ErrorKind::kRefused,
         "run {0} has finished its {1} steps; `muonctl fork {0} --set training.steps=N` trains on",
         run.id(), run.steps());
  }
  if (run.state() == v1::Run::succeeded && start == run.step() &&
      !sets_key(request.overrides(), "training.stop_after_evaluations") &&
      !sets_key(request.overrides(), "training.best")) {
    fail(ErrorKind::kRefused,
         "run {} has stopped early; `--set training.stop_after_evaluations=null` trains on",
         run.id());
  }
  check_until(request, start);
  Preparer preparer(admission_, helper_, {&run, request.overrides()});
  const ResolvedJob resolved = preparer.prepare(changed);
  if (const auto keys = changed_model_keys(run.job().model(), resolved.job.model()); !keys.empty())
    refuse_changed_config(run, keys);
  const v1::Inputs recorded = read_inputs(folder.inputs());
  v1::Inputs inputs = recorded;
  const v1::Plan plan =
      admit(resolved, inputs, folder,
            {.resumes = newest ? checkpoint_path(folder.checkpoints(), *newest) : fs::path()});
  const bool has_other_tokens = plan.data_digest() != before.data_digest();
  if (const std::optional<std::string> change = changed_data(recorded, inputs, resolved);
      change || (has_other_tokens && resolved.remade_sources.empty())) {
    fail(ErrorKind::kInvalid,
         "the data of run {0} has changed since it was submitted{1}; put it back, or go on with "
         "the new data through `muonctl fork {0}`",
         run.id(), change ? ": " + *change : "");
  }

  WrittenJob written{before.written_job(), Origins(folder.job())};
  written.apply(request.overrides());
  preparer.download(written);
  keep_model_files(resolved.job, folder, &folder);
  Caller::check();
  v1::Run queued = supervisor_.requeue(run.id(), [&](v1::StoredRun& record) {
    set_until(*record.mutable_run(), request);
    *record.mutable_written_job() = written.job;
    take_plan(record, plan);
    write_job(folder, plan, inputs);
    if (has_other_tokens) {
      record.add_earlier_data_digests(record.data_digest());
      record.set_data_digest(plan.data_digest());
      add_warning(
          *record.mutable_run(),
          fmt::format("the tokens of {} had gone, and the same files now give others, so from "
                      "step {} on the run differs from an unbroken one",
                      fmt::join(resolved.remade_sources, " and "), start));
    }
    if (newest || !record.has_saved_step()) return;
    record.clear_saved_step();
    record.mutable_run()->clear_fingerprint();
    add_warning(*record.mutable_run(),
                "resumed without a checkpoint, so it starts from its beginning");
  });
  if (queued.name() != run.name()) {
    remove_named_link(home_, run);
    add_named_link(home_, queued);
  }
  return queued;
}

v1::Run Intake::fork(const v1::ForkRunRequest& request) {
  v1::StoredRun record = new_record(request);
  if (std::optional<v1::Run> earlier = repeated(record)) return *earlier;
  const v1::StoredRun parent = supervisor_.get(request.run());
  WrittenJob written{parent.written_job(), Origins("the job of run " + parent.run().id())};
  if (written.job.mutable_labels()->erase(kSweepLabel) > 0)
    written.job.set_name("fork-of-" + parent.run().id());
  if (written.job.has_data()) written.job.mutable_data()->clear_skip_steps();
  written.apply(request.overrides());

  const ScratchFolder scratch(home_);
  const RunFolder folder(scratch / "run");
  std::vector<std::string> warnings;
  const std::optional<v1::Manifest> origin =
      borrow_origin(request, parent.run(), written, folder.origin(), warnings);
  const v1::Manifest manifest = origin.value_or(v1::Manifest());
  const ResolvedJob resolved =
      Preparer(admission_, helper_, {&parent.run(), request.overrides()}).prepare(written);
  *record.mutable_written_job() = written.job;
  check_config_unchanged(parent, request.overrides());
  if (resolved.job.training().steps() <= manifest.step()) {
    if (written.job.training().has_epochs()) {
      resolved.origins.refuse("training.epochs",
                              "counts from step 0, and so ends at step {}, but the fork starts "
                              "after step {}; raise it, or give training.steps",
                              resolved.job.training().steps(), manifest.step());
    }
    resolved.origins.refuse(
        "training.steps",
        "is {}, and the fork starts after step {}; raise it with --set, or choose "
        "an earlier --step",
        resolved.job.training().steps(), manifest.step());
  }
  check_until(request, manifest.step());
  const RunFolder parents(parent.run().run_dir());
  const v1::Inputs recorded = read_inputs(parents.inputs());
  v1::Inputs inputs = recorded;
  const v1::Plan plan =
      admit(resolved, inputs, folder, {.forks = origin ? folder.origin() : fs::path()});
  if (const auto change = unasked_change(recorded, inputs, "model.from", request.overrides())) {
    fail(ErrorKind::kInvalid,
         "the model of run {} has changed since it was submitted: {}; put it back, or take it as "
         "it is with `--set model.from={}`",
         parent.run().id(), *change, resolved.job.model().from());
  }
  for (const char* block : {"data", "model.entry"}) {
    if (const auto change = unasked_change(recorded, inputs, block, request.overrides()))
      warnings.push_back("the data is not that of the parent run: " + *change);
  }
  keep_model_files(resolved.job, folder,
                   sets_key(request.overrides(), "data.tokenizer") ? nullptr : &parents);
  record.set_origin_fingerprint(manifest.fingerprint());

  v1::Run& run = *record.mutable_run();
  for (const std::string& line : warnings) add_warning(run, line);
  if (!origin) return create({{std::move(record), plan, inputs, folder.root()}});
  run.set_step(manifest.step());
  run.mutable_forked_from()->set_run(parent.run().id());
  run.mutable_forked_from()->set_step(manifest.step());
  *run.mutable_forked_from()->mutable_kept() = plan.fork_keeps();
  return create({{std::move(record), plan, inputs, folder.root()}});
}

}  // namespace muond
