#include "server/runs/intake.h"

#include <fmt/ranges.h>
#include <google/protobuf/util/time_util.h>
#include <sys/sysinfo.h>

#include "common/json.h"
#include "common/secrets.h"
#include "core/base/hash.h"
#include "core/base/wording.h"
#include "server/launch/hosts.h"
#include "server/runs/run_checkpoints.h"
#include "server/runs/run_state.h"

namespace muond {
namespace {

constexpr std::size_t kLongestRequestId = 200;
constexpr double kBytesPerIdleRank = 100e6;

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
  if (request.request_id().size() > kLongestRequestId) {
    fail(ErrorKind::kInvalid, "a request id has at most {} bytes", kLongestRequestId);
  }
  v1::StoredRun record;
  record.set_request_id(request.request_id());
  // Not of the paths, which differ when a script is run again from another folder.
  Request essence = request;
  if constexpr (std::is_same_v<Request, v1::SubmitRunRequest>) {
    essence.mutable_job()->clear_path();
    essence.mutable_job()->mutable_overrides()->clear_directory();
  } else {
    essence.mutable_overrides()->clear_directory();
  }
  record.set_request_digest(Hasher().add(essence.SerializeAsString()).hex());
  set_until(*record.mutable_run(), request);
  return record;
}

void check_memory(const v1::Plan& plan, const Origins& origins) {
  struct sysinfo system{};
  if (sysinfo(&system) != 0) return;
  const double has = static_cast<double>(system.totalram + system.totalswap) * system.mem_unit;
  double needs = 0;
  for (const v1::RankPlan& rank : plan.ranks()) {
    needs += kBytesPerIdleRank + static_cast<double>(rank.memory_bytes());
  }
  // The plan may be too high by a fifth, and only a job that is sure not to fit is refused.
  if (0.8 * needs <= has) return;
  origins.refuse("model",
                 "{} parameters on {} need about {:.1f} GB, and this host has {:.1f} GB; `muonctl "
                 "plan` shows what `resources.weights: sharded` saves",
                 plan.parameter_count(), counted(plan.ranks_size(), "rank"), needs / 1e9,
                 has / 1e9);
}

void write_job(const RunFolder& folder, const v1::Plan& plan) {
  replace_file(folder.job(), to_json(plan.job(), 2) + "\n");
  replace_file(folder.plan(), to_json(plan) + "\n");
}

}  // namespace

Intake::Intake(DaemonHome home, v1::DaemonConfig config, RunStore& store, Supervisor& supervisor,
               const ModelHelper& helper)
    : home_(std::move(home)),
      config_(std::move(config)),
      store_(store),
      supervisor_(supervisor),
      helper_(helper) {
  for (const v1::Host& host : config_.hosts()) gpus_ += host.gpus();
  // How many there are is for Slurm to say.
  if (config_.slurm().gpus_per_node() > 0) gpus_ = std::numeric_limits<int>::max();
}

v1::Plan Intake::plan(const v1::JobSource& source) const {
  return helper_.plan(resolve_job(WrittenJob::read(source), gpus_ > 0));
}

v1::Plan Intake::admit(const ResolvedJob& resolved,
                       const std::optional<fs::path>& fork_from) const {
  const v1::Resources& resources = resolved.job.resources();
  const bool on_gpus = resources.device() == "cuda";
  if (on_gpus && gpus_ == 0) {
    resolved.origins.refuse(
        "resources.device", "cuda needs a GPU, and this daemon has none: {}; use `device: cpu`",
        config_.launcher() == "slurm" ? "its config gives no slurm.gpus_per_node"
                                      : "its hosts have none, or it was built without `--cuda`");
  }
  if (on_gpus && resources.ranks() > gpus_) {
    resolved.origins.refuse("resources.ranks", "each of {} needs a GPU, and this daemon has {}",
                            counted(resources.ranks(), "rank"), gpus_);
  }
  v1::Plan plan = helper_.plan(resolved, fork_from);
  if (!on_gpus && config_.hosts_size() == 1 && is_this_host(config_.hosts(0).name())) {
    check_memory(plan, resolved.origins);
  }
  return plan;
}

std::optional<v1::Run> Intake::repeated(const v1::StoredRun& record) const {
  const std::optional<v1::StoredRun> earlier = store_.find_request(record.request_id());
  if (!earlier) return std::nullopt;
  if (earlier->request_digest() != record.request_digest()) {
    fail(ErrorKind::kRefused,
         "request id {} was used for run {}, with another job; choose a new id",
         record.request_id(), earlier->run().id());
  }
  return supervisor_.get(earlier->run().id()).run();
}

v1::Run Intake::create(v1::StoredRun record, const v1::Plan& plan, const fs::path& folder) {
  v1::Run& run = *record.mutable_run();
  run.set_id(random_hex(6));
  *run.mutable_created_at() = google::protobuf::util::TimeUtil::GetCurrentTime();
  set_job(run, plan.job());
  for (const std::string& note : plan.notes()) add_warning(run, note);
  record.set_data_digest(plan.data_digest());

  // The folder comes first: one without a record is only litter, the reverse a lost run.
  const fs::path run_dir = home_.runs() / run.id();
  make_directories(folder);
  write_job(RunFolder(folder), plan);
  rename_durably(folder, run_dir);
  try {
    v1::Run added = supervisor_.add(record).run();
    if (added.id() == run.id()) return added;
  } catch (const Error&) {
    fs::remove_all(run_dir);
    throw;
  }
  fs::remove_all(run_dir);
  if (std::optional<v1::Run> earlier = repeated(record)) return *earlier;
  fail(ErrorKind::kRefused, "the run of request id {} has just been deleted", record.request_id());
}

v1::Run Intake::submit(const v1::SubmitRunRequest& request) {
  v1::StoredRun record = new_record(request);
  if (std::optional<v1::Run> earlier = repeated(record)) return *earlier;
  const WrittenJob written = WrittenJob::read(request.job());
  *record.mutable_written_job() = written.job;
  const v1::Plan plan = admit(resolve_job(written, gpus_ > 0));
  return create(std::move(record), plan, ScratchFolder(home_) / "run");
}

v1::Run Intake::resume(const v1::ResumeRunRequest& request) {
  const v1::StoredRun before = supervisor_.get(request.run());
  const v1::Run& run = before.run();
  const RunFolder folder(run.run_dir());
  if (is_live(run.state())) {
    fail(ErrorKind::kRefused, "run {} is {}; only a paused, failed or cancelled run can resume",
         run.id(), v1::Run::State_Name(run.state()));
  }

  // On the resolved job, so that a later version's defaults cannot change the experiment.
  WrittenJob changed{run.job(), Origins(folder.job())};
  changed.apply(request.overrides());
  if (!same_experiment(changed.job, run.job())) {
    fail(ErrorKind::kInvalid,
         "resume goes on with the same experiment, and `--set {0}` would change it; `muonctl fork "
         "{1} --set {0}` starts a new run from this one's checkpoint",
         fmt::join(request.overrides().set(), " --set "), run.id());
  }
  const std::int64_t start = newest_good_step(folder).value_or(run.forked_from().step());
  if (run.state() == v1::Run::succeeded && start == run.steps()) {
    fail(ErrorKind::kRefused,
         "run {0} has finished its {1} steps; `muonctl fork {0} --set training.steps=N` trains on",
         run.id(), run.steps());
  }
  check_until(request, start);
  const v1::Plan plan = admit(resolve_job(changed, gpus_ > 0));
  if (plan.data_digest() != before.data_digest()) {
    fail(ErrorKind::kInvalid,
         "the data of run {0} has changed since it was submitted; put it back, or go on with the "
         "new data through `muonctl fork {0}`",
         run.id());
  }

  WrittenJob written{before.written_job(), Origins(folder.job())};
  written.apply(request.overrides());
  return supervisor_.requeue(run.id(), [&](v1::StoredRun& record) {
    set_until(*record.mutable_run(), request);
    set_job(*record.mutable_run(), plan.job());
    *record.mutable_written_job() = written.job;
    forget_placement(*record.mutable_run());
    for (const std::string& note : plan.notes()) add_warning(*record.mutable_run(), note);
    write_job(folder, plan);
  });
}

v1::Run Intake::fork(const v1::ForkRunRequest& request) {
  v1::StoredRun record = new_record(request);
  if (std::optional<v1::Run> earlier = repeated(record)) return *earlier;
  const v1::StoredRun parent = supervisor_.get(request.run());
  WrittenJob written{parent.written_job(), Origins("the job of run " + parent.run().id())};
  written.apply(request.overrides());
  *record.mutable_written_job() = written.job;
  const ResolvedJob resolved = resolve_job(written, gpus_ > 0);

  const ScratchFolder scratch(home_);
  const RunFolder folder(scratch / "run");
  std::vector<std::string> passed_over;
  const v1::Manifest manifest =
      borrow_checkpoint(RunFolder(parent.run().run_dir()),
                        request.has_step() ? std::optional(request.step()) : std::nullopt,
                        folder.origin(), passed_over);
  if (resolved.job.training().steps() <= manifest.step()) {
    resolved.origins.refuse(
        "training.steps",
        "is {}, and the fork starts after step {}; raise it with --set, or choose "
        "an earlier --step",
        resolved.job.training().steps(), manifest.step());
  }
  check_until(request, manifest.step());
  const v1::Plan plan = admit(resolved, folder.origin());

  v1::Run& run = *record.mutable_run();
  run.set_step(manifest.step());
  run.mutable_forked_from()->set_run(parent.run().id());
  run.mutable_forked_from()->set_step(manifest.step());
  *run.mutable_forked_from()->mutable_kept() = plan.fork_keeps();
  for (const std::string& line : passed_over) add_warning(run, line);
  return create(std::move(record), plan, folder.root());
}

}  // namespace muond
