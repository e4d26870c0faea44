#include "server/launch/model_helper.h"

#include <sys/wait.h>

#include <semaphore>
#include <thread>

#include "common/json.h"
#include "common/worker_protocol.h"
#include "core/base/stopwatch.h"
#include "server/launch/mpirun.h"

namespace muond {
namespace {

constexpr double kDeadlineSeconds = 3600;

// A burst of submits must not start a process each.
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
  const pid_t pid = children_.start({arguments, without_network_hooks(), scratch / "output"});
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
  const std::optional<v1::Failure> failure = diagnose(output, {});
  if (!failure) {
    fail(ErrorKind::kTransient, "muon-worker {} {}: {}", arguments[1],
         describe_wait_status(*status), last_words(output));
  }
  const bool invalid = WIFEXITED(*status) && WEXITSTATUS(*status) == worker_protocol::kExitInvalid;
  throw Error(invalid ? ErrorKind::kInvalid : ErrorKind::kRefused, failure->message());
}

v1::Plan ModelHelper::plan(const ResolvedJob& resolved,
                           const std::optional<fs::path>& fork_from) const {
  const ScratchFolder scratch(home_);
  replace_file(scratch / "job.json", to_json(resolved.job));
  std::vector<std::string> arguments{"plan", scratch / "job.json", scratch / "plan"};
  if (fork_from) arguments.push_back(*fork_from);
  try {
    run(arguments, scratch);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInvalid) throw;
    // The worker's message starts with the key at fault, where there is one.
    const std::string message = error.what();
    fail(ErrorKind::kInvalid, "{}: {}",
         resolved.origins.place_of(message.substr(0, message.find_first_of(" :"))), message);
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

int ModelHelper::count_gpus() const {
  // Without a driver there is nothing to ask, and the daemon starts sooner.
  if (!fs::exists("/dev/nvidiactl") && !fs::exists("/dev/dxg")) return 0;
  const ScratchFolder scratch(home_);
  run({"gpus", scratch / "count"}, scratch);
  return std::stoi(read_file(scratch / "count"));
}

}  // namespace muond
