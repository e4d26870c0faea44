#include "server/launch/model_helper.h"

#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <functional>
#include <semaphore>
#include <thread>

#include "common/formats/experiment.h"
#include "common/formats/json.h"
#include "common/formats/run_folder.h"
#include "common/formats/text_file.h"
#include "common/process/failure.h"
#include "common/process/nvidia_driver.h"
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
void naming_the_place(const Origins& origins, const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInvalid) throw;
    fail(ErrorKind::kInvalid, "{}: {}", origins.place_of(error.key()), error.what());
  }
}

constexpr const char* kStartPython = R"(import json, sys
try:
    from muond._tokenize.for_daemon import main
    main(*sys.argv[1:])
except ImportError as error:
    message = f"data.python: {sys.executable} cannot import {error.name}; install 'muond[tokenize]' there, or name another interpreter"
    sys.exit("muond failure: " + json.dumps({"message": message, "cause": "INVALID", "key": "data.python"}))
)";

}  // namespace

void ModelHelper::run_worker(std::vector<std::string> arguments,
                             const ScratchFolder& scratch) const {
  arguments.insert(arguments.begin(), sibling_program("muon-worker"));
  run(arguments, "muon-worker " + arguments[1], scratch);
}

void ModelHelper::run(const std::vector<std::string>& command, const std::string& name,
                      const ScratchFolder& scratch) const {
  const HelperSlot slot;
  const pid_t pid = children_.start({command, {}, scratch / "output"});
  std::optional<int> status;
  for (const Stopwatch waited; !(status = children_.take_status(pid));
       std::this_thread::sleep_for(std::chrono::milliseconds(5))) {
    if (waited.seconds() < kDeadlineSeconds) continue;
    children_.abandon(pid);
    fail(ErrorKind::kTransient, "{} did not finish in {} s", name, kDeadlineSeconds);
  }
  if (*status == 0) return;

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
  return run_planner("plan", resolved, {}, ScratchFolder(home_));
}

v1::Plan ModelHelper::admit(const ResolvedJob& resolved, v1::Inputs& inputs, const fs::path& code,
                            const std::optional<fs::path>& fork_from) const {
  const ScratchFolder scratch(home_);
  write_inputs(scratch / "inputs", inputs);
  std::vector<std::string> operands{scratch / "inputs"};
  if (fork_from) operands.push_back(*fork_from);
  const fs::path beside_job = RunFolder(scratch / "").code();
  const bool has_code = fs::exists(code);
  if (has_code) fs::create_directory_symlink(code, beside_job);
  v1::Plan plan = run_planner("admit", resolved, operands, scratch);
  if (!has_code && fs::exists(beside_job)) {
    make_directories(code.parent_path());
    rename_durably(beside_job, code);
  }
  inputs = read_inputs(scratch / "inputs");
  return plan;
}

v1::Plan ModelHelper::run_planner(const std::string& command, const ResolvedJob& resolved,
                                  const std::vector<std::string>& operands,
                                  const ScratchFolder& scratch) const {
  replace_file(scratch / "job.json", to_json(resolved.job));
  replace_file(scratch / "placement.json", to_json(resolved.placement));
  std::vector<std::string> arguments{command, scratch / "job.json", scratch / "plan"};
  arguments.insert(arguments.end(), operands.begin(), operands.end());
  naming_the_place(resolved.origins, [&] { run_worker(arguments, scratch); });
  v1::Plan plan;
  if (!plan.ParseFromString(read_file(scratch / "plan"))) {
    fail(ErrorKind::kDamaged, "muon-worker's plan cannot be read; is it of another version?");
  }
  for (const std::string& note : resolved.notes) plan.add_notes(note);
  return plan;
}

void ModelHelper::export_model(const fs::path& checkpoint, const fs::path& folder,
                               const v1::ExportOptions& options) const {
  const ScratchFolder scratch(home_);
  replace_file(scratch / "options.json", to_json(options));
  run_worker({"export", checkpoint, folder, scratch / "options.json"}, scratch);
}

v1::Evaluation ModelHelper::evaluate(const ResolvedJob& resolved, const fs::path& code,
                                     const std::optional<fs::path>& checkpoint,
                                     bool uses_average) const {
  const ScratchFolder scratch(home_);
  replace_file(scratch / "job.json", to_json(resolved.job));
  std::vector<std::string> arguments{"evaluate", scratch / "job.json", code,
                                     scratch / "found.json"};
  if (checkpoint) arguments.insert(arguments.end(), {*checkpoint, uses_average ? "ema" : "master"});
  naming_the_place(resolved.origins, [&] { run_worker(arguments, scratch); });
  return read_json_file<v1::Evaluation>(scratch / "found.json");
}

v1::Job ModelHelper::ask_python(const std::string& command, const v1::Job& job,
                                const Origins& origins) const {
  const std::string& python = job.data().python();
  if (::access(python.c_str(), X_OK) != 0 || fs::is_directory(python))
    origins.refuse("data.python", "{} is no program on the daemon's host", python);
  const ScratchFolder scratch(home_);
  replace_file(scratch / "job.json", to_json(job));
  naming_the_place(origins, [&] {
    run({python, "-c", kStartPython, command, scratch / "", home_.tokens()}, command, scratch);
  });
  return read_json_file<v1::Job>(scratch / "keys.json");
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
  const ScratchFolder scratch(home_);
  run_worker({"probe", scratch / "report.json"}, scratch);
  return read_json_file<v1::HostReport>(scratch / "report.json");
}

v1::KernelReport ModelHelper::check_kernels(const std::string& device) const {
  const ScratchFolder scratch(home_);
  run_worker({"check", device, scratch / "report.json"}, scratch);
  return read_json_file<v1::KernelReport>(scratch / "report.json");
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
