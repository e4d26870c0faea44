#include "server/launch/model_helper.h"

#include <sys/wait.h>

#include <semaphore>
#include <thread>

#include "common/experiment.h"
#include "common/failure.h"
#include "common/json.h"
#include "common/nvidia_driver.h"
#include "common/run_folder.h"
#include "core/base/stopwatch.h"
#include "server/launch/diagnosis.h"

namespace muond {
namespace {

constexpr double kDeadlineSeconds = 3600;

// Lets only four helpers run at once, so that a burst of submits cannot flood the host.
class Turn {
 public:
  Turn() { turns().acquire(); }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() { turns().release(); }

 private:
  static std::counting_semaphore<>& turns() {
    static std::counting_semaphore<> semaphore(4);
    return semaphore;
  }
};

}  // namespace

void ModelHelper::run(std::vector<std::string> arguments, const ScratchFolder& scratch) const {
  const Turn turn;
  arguments.insert(arguments.begin(), sibling_program("muon-worker"));
  const pid_t pid = children_.start({arguments, {}, scratch / "output"});
  std::optional<int> status;
  for (const Stopwatch waited; !(status = children_.take_status(pid));
       std::this_thread::sleep_for(std::chrono::milliseconds(5))) {
    if (waited.seconds() < kDeadlineSeconds) continue;
    children_.abandon(pid);
    fail(ErrorKind::kTransient, "muon-worker {} did not finish in {} s", arguments[1],
         kDeadlineSeconds);
  }
  if (*status == 0) return;

  const std::string output = read_file(scratch / "output");
  const std::optional<v1::Failure> failure = diagnose(output);
  if (!failure) {
    fail(ErrorKind::kTransient, "muon-worker {} {}: {}", arguments[1],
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
  std::vector<std::string> arguments{command, scratch / "job.json", scratch / "plan"};
  arguments.insert(arguments.end(), operands.begin(), operands.end());
  try {
    run(arguments, scratch);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInvalid) throw;
    fail(ErrorKind::kInvalid, "{}: {}", resolved.origins.place_of(error.key()), error.what());
  }
  v1::Plan plan;
  if (!plan.ParseFromString(read_file(scratch / "plan"))) {
    fail(ErrorKind::kDamaged, "muon-worker's plan cannot be read; is it of another version?");
  }
  for (const std::string& note : resolved.notes) plan.add_notes(note);
  return plan;
}

void ModelHelper::export_model(const fs::path& checkpoint, const fs::path& folder) const {
  run({"export", checkpoint, folder}, ScratchFolder(home_));
}

v1::HostReport ModelHelper::probe() const {
  const ScratchFolder scratch(home_);
  run({"probe", scratch / "report.json"}, scratch);
  return read_json_file<v1::HostReport>(scratch / "report.json");
}

v1::KernelReport ModelHelper::check_kernels(const std::string& device) const {
  const ScratchFolder scratch(home_);
  run({"check", device, scratch / "report.json"}, scratch);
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
