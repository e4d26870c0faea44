#include "server/launch/model_helper.h"

#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <functional>
#include <semaphore>
#include <thread>

#include "common/formats/helper_folder.h"
#include "common/formats/text_file.h"
#include "common/process/failure.h"
#include "common/process/nvidia_driver.h"
#include "common/process/python_command.h"
#include "core/base/stopwatch.h"
#include "server/launch/diagnosis.h"

namespace muond {
namespace {

constexpr double kDeadlineSeconds = 3600;

// Lets only four helpers run at once, so that a burst of submits cannot flood the host.
class HelperSlot {
 public:
  HelperSlot() { slots().acquire(); }
  HelperSlot(const HelperSlot&) = delete;
  HelperSlot& operator=(const HelperSlot&) = delete;
  ~HelperSlot() { slots().release(); }

 private:
  static std::counting_semaphore<>& slots() {
    static std::counting_semaphore<> semaphore(4);
    return semaphore;
  }
};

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
  const std::string name =
      fmt::format("the helper for `{}`",
                  v1::HelperRequest::descriptor()->FindFieldByNumber(request.work_case())->name());
  const ScratchFolder scratch(home_);
  const HelperFolder folder(program.emplace_back(scratch / ""));
  folder.write(request);
  const HelperSlot slot;
  const pid_t pid = children_.start({program, {}, scratch / "output"});
  std::optional<int> status;
  for (const Stopwatch waited; !(status = children_.take_status(pid));
       std::this_thread::sleep_for(std::chrono::milliseconds(5))) {
    if (waited.seconds() < kDeadlineSeconds) continue;
    children_.abandon(pid);
    fail(ErrorKind::kTransient, "{} did not finish in {} s", name, kDeadlineSeconds);
  }
  if (*status == 0) return folder.reply();

  const std::string output = read_file(scratch / "output");
  const std::optional<v1::Failure> failure = diagnose(output);
  if (!failure) {
    fail(ErrorKind::kTransient, "{} {}: {}", name, describe_wait_status(*status),
         last_words(output));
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

v1::Plan ModelHelper::admit(const ResolvedJob& resolved, v1::Inputs& inputs, const fs::path& code,
                            const Start& start) const {
  // A new copy of the code appears whole or not at all.
  const ScratchFolder scratch(home_);
  const fs::path new_code = scratch / "code";
  v1::HelperRequest request;
  v1::HelperRequest::PlanJob& work = *request.mutable_plan();
  work.set_code(fs::exists(code) ? code : new_code);
  *work.mutable_inputs() = inputs;
  if (!start.forks.empty()) work.set_forks(start.forks);
  if (!start.resumes.empty()) work.set_resumes(start.resumes);
  const v1::HelperReply reply = ask_for_plan(resolved, request);
  if (fs::exists(new_code)) {
    make_directories(code.parent_path());
    rename_durably(new_code, code);
  }
  inputs = reply.inputs();
  return reply.plan();
}

v1::HelperReply ModelHelper::ask_for_plan(const ResolvedJob& resolved,
                                          v1::HelperRequest request) const {
  *request.mutable_plan()->mutable_job() = resolved.job;
  *request.mutable_plan()->mutable_placement() = resolved.placement;
  v1::HelperReply reply = naming_the_place(resolved.origins, [&] { return ask_worker(request); });
  for (const std::string& note : resolved.notes) reply.mutable_plan()->add_notes(note);
  return reply;
}

void ModelHelper::export_model(const fs::path& checkpoint, const fs::path& folder,
                               const v1::ExportOptions& options, const std::string& python) const {
  v1::HelperRequest request;
  v1::HelperRequest::Export& work = *request.mutable_export_model();
  work.set_checkpoint(checkpoint);
  work.set_folder(folder);
  *work.mutable_options() = options;
  work.set_python(python);
  ask_worker(request);
}

v1::Evaluation ModelHelper::evaluate(const ResolvedJob& resolved, const fs::path& code,
                                     const std::optional<fs::path>& checkpoint,
                                     bool uses_average) const {
  v1::HelperRequest request;
  v1::HelperRequest::Evaluate& work = *request.mutable_evaluate();
  *work.mutable_job() = resolved.job;
  work.set_code(code);
  work.set_checkpoint(checkpoint.value_or(""));
  work.set_ema(uses_average);
  return naming_the_place(resolved.origins, [&] { return ask_worker(request); }).evaluation();
}

v1::Job ModelHelper::download(const v1::Job& job, const Origins& origins) const {
  v1::HelperRequest request;
  *request.mutable_download() = job;
  return ask_python(request, job.data().python(), origins);
}

v1::Job ModelHelper::tokenize(const v1::Job& job, const Origins& origins) const {
  v1::HelperRequest request;
  *request.mutable_tokenize()->mutable_job() = job;
  request.mutable_tokenize()->set_cache(home_.tokens());
  return ask_python(request, job.data().python(), origins);
}

v1::Job ModelHelper::ask_python(const v1::HelperRequest& request, const std::string& python,
                                const Origins& origins) const {
  if (::access(python.c_str(), X_OK) != 0 || fs::is_directory(python))
    origins.refuse("data.python", "{} is no program on the daemon's host", python);
  const std::vector<std::string> program = python_command(python, "data.python", "muond._tokenize");
  return naming_the_place(origins, [&] { return ask(program, request); }).keys();
}

std::vector<std::string> ModelHelper::progress() const {
  std::vector<std::string> lines;
  std::error_code unreadable;
  for (const fs::path& folder : fs::directory_iterator(home_.scratch(), unreadable)) {
    // The call may end at any time, and take its folder along.
    std::ifstream file(folder / "progress");
    if (std::string line; std::getline(file, line)) lines.push_back(as_utf8(line));
  }
  return lines;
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
