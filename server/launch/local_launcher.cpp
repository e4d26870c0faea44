#include "server/launch/local_launcher.h"

#include <spdlog/spdlog.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <csignal>

#include "core/base/file.h"
#include "server/launch/mpirun.h"
#include "server/launch/process_session.h"

namespace muond {
namespace {

// A process that outlasts SIGKILL by this much is stuck in the kernel, and cannot write.
constexpr double kGiveUpSeconds = 30;

class LocalLauncher final : public Launcher {
 public:
  LocalLauncher(const v1::DaemonConfig& config, const v1::StoredRun& record, RunFolder folder,
                Children& children)
      : config_(config),
        folder_(std::move(folder)),
        children_(children),
        mark_(attempt_mark(record.run().id(), record.attempts())),
        scratch_("/dev/shm/" + launch_name(record)),
        stall_seconds_(record.run().job().resources().stall_seconds()),
        pid_(record.launch().pid()),
        has_mpirun_(needs_mpirun(config, record.launch().places())) {}

  void start(const v1::Attempt& attempt) override {
    const bool has_scratch = ::mkdir(scratch_.c_str(), 0700) == 0;
    pid_ = children_.start(ranks_command(config_, attempt, folder_, has_scratch ? scratch_ : ""));
    is_own_child_ = true;
    spdlog::info("run {}: {} has pid {}", attempt.run(), leader_name(), pid_);
  }

  void stop() override {
    stopping_ = true;
    session().signal_leader(SIGTERM);
    session().signal_leader(SIGCONT);
  }

  Status poll(double seconds) override {
    if (!leader_is_gone_) check_leader(seconds);
    if (!leader_is_gone_ && !stopping_) {
      if (frozen_for_ <= stall_seconds_) return {};
      return {.verdict =
                  failure(fmt::format("{} (pid {}) was frozen for {} s (resources.stall_seconds)",
                                      leader_name(), pid_, stall_seconds_),
                          true)};
    }
    if (!processes_are_gone(seconds)) return {Phase::kEnding};
    std::error_code ignored;
    fs::remove_all(scratch_, ignored);
    return {Phase::kGone,
            leader_name() + " " + (wait_status_ ? describe_wait_status(*wait_status_) : "ended"),
            std::nullopt, wait_status_ && WIFEXITED(*wait_status_), rank_signal()};
  }

  bool identify(v1::Launch& launch) const override {
    if (launch.pid() == pid_) return false;
    launch.set_pid(pid_);
    return true;
  }

 private:
  [[nodiscard]] ProcessSession session() const { return {pid_, mark_}; }

  [[nodiscard]] std::string leader_name() const { return has_mpirun_ ? "mpirun" : "rank 0"; }

  // Like a shell, mpirun exits with 128 plus the signal that ended a rank.
  [[nodiscard]] std::optional<int> rank_signal() const {
    if (!wait_status_) return std::nullopt;
    const int status = *wait_status_;
    const int signal = has_mpirun_ ? (WIFEXITED(status) ? WEXITSTATUS(status) - 128 : 0)
                                   : (WIFSIGNALED(status) ? WTERMSIG(status) : 0);
    return signal > 0 && signal < NSIG ? std::optional(signal) : std::nullopt;
  }

  void check_leader(double seconds) {
    const ProcessSession::Leader leader = session().leader();
    if (is_own_child_) wait_status_ = children_.take_status(pid_);
    leader_is_gone_ =
        is_own_child_ ? wait_status_.has_value() : leader == ProcessSession::Leader::kGone;
    frozen_for_ = leader == ProcessSession::Leader::kStopped ? frozen_for_ + seconds : 0;
  }

  [[nodiscard]] bool processes_are_gone(double seconds) {
    ending_for_ += seconds;
    if (leader_is_gone_ || ending_for_ > kMpirunGraceSeconds) session().kill_all();
    if (leader_is_gone_ && session().is_empty()) return true;
    if (ending_for_ < kGiveUpSeconds) return false;
    spdlog::warn("attempt {}: a process in session {} outlasts SIGKILL; going on without it", mark_,
                 pid_);
    if (is_own_child_ && !leader_is_gone_) children_.abandon(pid_);
    return true;
  }

  const v1::DaemonConfig& config_;
  RunFolder folder_;
  Children& children_;
  std::string mark_;
  // Open MPI's shared memory and sockets go here, so that they can be removed after mpirun is
  // killed.
  fs::path scratch_;
  double stall_seconds_;
  // The session's leader. It is 0 before `start`, or if a daemon died before it stored the id.
  pid_t pid_;
  bool has_mpirun_;

  bool is_own_child_ = false;
  bool stopping_ = false;
  bool leader_is_gone_ = false;
  std::optional<int> wait_status_;
  double frozen_for_ = 0;
  double ending_for_ = 0;
};

}  // namespace

std::unique_ptr<Launcher> make_local_launcher(const v1::DaemonConfig& config,
                                              const v1::StoredRun& record, RunFolder folder,
                                              Children& children) {
  return std::make_unique<LocalLauncher>(config, record, std::move(folder), children);
}

}  // namespace muond
