#include "server/launch/model_helper.h"

#include <sys/wait.h>
#include <unistd.h>

#include <functional>

#include "common/formats/helper_folder.h"
#include "common/process/failure.h"
#include "common/process/nvidia_driver.h"
#include "common/process/python_command.h"
#include "server/launch/diagnosis.h"
#include "server/launch/helper_process.h"

namespace muond {
namespace {

std::string activity_of(const v1::HelperRequest& request) {
  if (request.has_plan() || request.has_plans()) return "building the model and reading its data";
  if (request.has_export_model()) return "writing the export";
  if (request.has_evaluate()) return "loading the checkpoint and scoring it";
  if (request.has_explain()) return "building the model and reading the step's samples";
  if (request.has_download() || request.has_fetch()) return "downloading";
  if (request.has_backup()) return "waiting for " + request.backup().url();
  return request.has_tokenize() ? "reading the data" : "checking the installation";
}

// Puts the place of the job's key before a refusal.
v1::HelperReply naming_the_place(const Origins& origins,
                                 const std::function<v1::HelperReply()>& work) {
  try {
    return work();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInvalid) throw;
    fail(ErrorKind::kInvalid, "{}: {}", origins.place_of(error.key()), error.what());
  }
}

}  // namespace

v1::HelperReply ModelHelper::ask_worker(const v1::HelperRequest& request) const {
  return ask({sibling_program("muon-worker"), "helper"}, request);
}

v1::HelperReply ModelHelper::ask(std::vector<std::string> program,
                                 const v1::HelperRequest& request) const {
  const std::string activity = activity_of(request);
  const ScratchFolder scratch(home_);
  const HelperFolder folder(program.emplace_back(scratch / ""));
  folder.write(request);
  const std::optional<int> status =
      HelperProcess(home_, children_, {program, {}, scratch / "output"},
                    /*takes_a_turn=*/!request.has_backup() && !request.has_fetch())
          .wait(folder, activity, stall_seconds_);
  if (!status) {
    fail(ErrorKind::kRefused,
         "there was no progress for {} s in {}; the daemon's helper_stall_seconds sets that limit",
         stall_seconds_, activity);
  }
  if (*status == 0) return folder.reply();

  const std::string output = read_file(scratch / "output");
  const std::optional<v1::Failure> failure = diagnose(output);
  if (!failure) {
    fail(ErrorKind::kTransient, "the helper for `{}` {}: {}",
         v1::HelperRequest::descriptor()->FindFieldByNumber(request.work_case())->name(),
         describe_wait_status(*status), last_words(output));
  }
  const bool is_in_job = failure->cause() == v1::Failure::INVALID || !failure->key().empty();
  // A status is short, and the last frames tell the most.
  constexpr std::size_t kMostTraceback = 1200;
  std::string traceback = failure->traceback();
  if (traceback.size() > kMostTraceback) {
    const std::size_t cut = traceback.find('\n', traceback.size() - kMostTraceback);
    traceback = traceback.substr(0, traceback.find('\n')) + "\n  ..." +
                traceback.substr(std::min(cut, traceback.size()));
  }
  throw Error(is_in_job ? ErrorKind::kInvalid : ErrorKind::kRefused,
              failure->message() + (traceback.empty() ? "" : "\n" + traceback), failure->key());
}

v1::Plan ModelHelper::plan(const ResolvedJob& resolved) const {
  return ask_for_plan(resolved, {}).plan();
}

v1::Plan ModelHelper::plan_copy(const ResolvedJob& resolved, const v1::Run& run) const {
  v1::HelperRequest request;
  request.mutable_plan()->set_code(RunFolder(run.run_dir()).code());
  return ask_for_plan(resolved, request).plan();
}

v1::Plan ModelHelper::admit(const ResolvedJob& resolved, v1::Inputs& inputs, const fs::path& code,
                            const Start& start) const {
  // A new copy of the code appears whole or not at all.
  const ScratchFolder scratch(home_);
  const fs::path new_code = scratch / "code";
  v1::HelperRequest request;
  v1::HelperRequest::PlanJob& work = *request.mutable_plan();
  work.set_code(fs::exists(code) ? code : new_code);
  work.set_tokenizer(scratch / "tokenizer");
  known_files_.add_to(*work.mutable_inputs() = inputs);
  if (!start.forks.empty()) work.set_forks(start.forks);
  if (!start.resumes.empty()) work.set_resumes(start.resumes);
  const v1::HelperReply reply = ask_for_plan(resolved, request);
  const RunFolder run(code.parent_path());
  // An installed entry may have no modules to copy, so a missing copy alone is no loss.
  if (fs::exists(new_code) && !start.resumes.empty()) {
    fail(ErrorKind::kDamaged,
         "{} has gone; restore it, or go on with the code as it is now through `muonctl fork {}`",
         code.string(), run.root().filename().string());
  }
  for (const auto& [made, kept] :
       {std::pair{fs::path(work.tokenizer()), run.tokenizer()}, std::pair{new_code, code}}) {
    if (!fs::exists(made) || fs::exists(kept)) continue;
    make_directories(run.root());
    rename_durably(made, kept);
  }
  known_files_.learn(inputs = reply.inputs());
  return reply.plan();
}

std::vector<v1::HelperReply> ModelHelper::admit_all(const std::vector<ResolvedJob>& jobs) const {
  v1::HelperRequest request;
  for (const ResolvedJob& resolved : jobs) {
    v1::HelperRequest::PlanJob& work = *request.mutable_plans()->add_jobs();
    *work.mutable_job() = resolved.job;
    *work.mutable_placement() = resolved.placement;
    work.mutable_inputs();
  }
  known_files_.add_to(*request.mutable_plans()->mutable_jobs(0)->mutable_inputs());
  // A sweep's jobs have their keys from the same places.
  v1::HelperReply all = naming_the_place(jobs.front().origins, [&] { return ask_worker(request); });
  known_files_.learn(all.each(0).inputs());
  std::vector<v1::HelperReply> replies;
  for (const ResolvedJob& resolved : jobs) {
    v1::HelperReply& reply = *all.mutable_each(static_cast<int>(replies.size()));
    for (const std::string& note : resolved.notes) reply.mutable_plan()->add_notes(note);
    replies.push_back(std::move(reply));
  }
  return replies;
}

v1::HelperReply ModelHelper::ask_for_plan(const ResolvedJob& resolved,
                                          v1::HelperRequest request) const {
  *request.mutable_plan()->mutable_job() = resolved.job;
  *request.mutable_plan()->mutable_placement() = resolved.placement;
  request.mutable_plan()->set_probes_loss(resolved.probes_loss);
  request.mutable_plan()->set_names_lanes(resolved.names_lanes);
  v1::HelperReply reply = naming_the_place(resolved.origins, [&] { return ask_worker(request); });
  for (const std::string& note : resolved.notes) reply.mutable_plan()->add_notes(note);
  return reply;
}

void ModelHelper::export_model(const fs::path& checkpoint, const fs::path& folder,
                               const v1::ExportOptions& options, const v1::Model& model) const {
  v1::HelperRequest request;
  v1::HelperRequest::Export& work = *request.mutable_export_model();
  work.set_checkpoint(checkpoint);
  work.set_folder(folder);
  *work.mutable_options() = options;
  work.set_python(model.python());
  work.set_adapter(model.lora().from());
  ask_worker(request);
}

v1::Evaluation ModelHelper::evaluate(const ResolvedJob& resolved, const RunFolder& run,
                                     const std::optional<fs::path>& checkpoint, bool uses_average,
                                     const v1::Inputs& unchanged) const {
  v1::HelperRequest request;
  v1::HelperRequest::Evaluate& work = *request.mutable_evaluate();
  *work.mutable_job() = resolved.job;
  work.set_code(run.code());
  work.set_tokenizer(run.tokenizer());
  work.set_checkpoint(checkpoint.value_or(""));
  work.set_ema(uses_average);
  *work.mutable_inputs() = unchanged;
  return naming_the_place(resolved.origins, [&] { return ask_worker(request); }).evaluation();
}

v1::Explanation ModelHelper::explain(const v1::HelperRequest::Explain& work) const {
  v1::HelperRequest request;
  *request.mutable_explain() = work;
  return ask_worker(request).explanation();
}

v1::Job ModelHelper::download(const v1::Job& job, const Origins& origins) const {
  v1::HelperRequest request;
  *request.mutable_download() = job;
  return ask_python(request, job.data().python(), origins).keys();
}

v1::HelperReply ModelHelper::tokenize(const v1::Job& job, const Origins& origins,
                                      bool checks_export) const {
  v1::HelperRequest request;
  *request.mutable_tokenize()->mutable_job() = job;
  request.mutable_tokenize()->set_cache(home_.tokens());
  request.mutable_tokenize()->set_checks_export(checks_export);
  return ask_python(request, job.data().python(), origins);
}

v1::HelperReply ModelHelper::ask_python(const v1::HelperRequest& request, const std::string& python,
                                        const Origins& origins) const {
  if (::access(python.c_str(), X_OK) != 0 || fs::is_directory(python))
    origins.refuse("data.python", "{} is no program on the daemon's host", python);
  const std::vector<std::string> program = python_command(python, "data.python", "muond._tokenize");
  return naming_the_place(origins, [&] { return ask(program, request); });
}

std::vector<std::string> ModelHelper::in_own_python(const std::string& module) const {
  if (::access(own_python_.c_str(), X_OK) != 0 || fs::is_directory(own_python_)) {
    fail(ErrorKind::kRefused,
         "trackers and stores need Python, and {}; name one under `python` in the daemon's config",
         own_python_.empty() ? "the daemon's PATH has none" : own_python_ + " is no program");
  }
  return python_command(own_python_, "the daemon's `python`", module);
}

std::string ModelHelper::fetch(const std::string& url, const std::string& key,
                               const Origins& origins) const {
  v1::HelperRequest request;
  request.mutable_fetch()->set_url(url);
  request.mutable_fetch()->set_key(key);
  request.mutable_fetch()->set_cache(home_.tokens());
  return naming_the_place(origins, [&] { return ask(in_own_python("muond._stores"), request); })
      .fetched();
}

void ModelHelper::check_tracker(const std::string& name, const Origins& origins) const {
  v1::HelperRequest request;
  request.set_check_tracker(name);
  naming_the_place(origins, [&] { return ask(in_own_python("muond._trackers"), request); });
}

v1::BackupResult ModelHelper::work_on_store(const v1::BackupWork& work) const {
  v1::HelperRequest request;
  *request.mutable_backup() = work;
  return ask(in_own_python("muond._stores"), request).backup();
}

v1::HostReport ModelHelper::probe() const {
  v1::HelperRequest request;
  request.mutable_probe();
  return ask_worker(request).host();
}

v1::KernelReport ModelHelper::check_kernels(const std::string& device) const {
  v1::HelperRequest request;
  request.set_check_kernels(device);
  return ask_worker(request).kernels();
}

v1::HostReport ModelHelper::find_gpus() const {
  // Without NVIDIA's driver there is nothing to ask, and the daemon starts sooner.
  if (!has_nvidia_driver()) return {};
  try {
    return probe();
  } catch (const Error& error) {
    v1::HostReport report;
    report.set_has_cuda(true);
    report.set_gpu_problem(error.what());
    return report;
  }
}

}  // namespace muond
