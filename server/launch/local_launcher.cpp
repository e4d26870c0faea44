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
        scratch_(fmt::format("/dev/shm/muond-{}-{}", record.run().id(), record.attempts())),
        stall_seconds_(record.run().job().resources().stall_seconds()),
        pid_(record.launch().pid()) {}

  void start(const v1::Attempt& attempt) override {
    const bool has_scratch = ::mkdir(scratch_.c_str(), 0700) == 0;
    pid_ = children_.start(mpirun_command(config_, attempt, folder_, has_scratch ? scratch_ : ""));
    is_own_child_ = true;
    spdlog::info("run {}: under mpirun {}", attempt.run(), pid_);
  }

  void stop() override {
    stopping_ = true;
    session().signal_leader(SIGTERM);
    session().signal_leader(SIGCONT);
  }

  Status poll(double seconds) override {
    if (!mpirun_is_gone_) check_mpirun(seconds);
    if (!mpirun_is_gone_ && !stopping_) {
      if (frozen_for_ <= stall_seconds_) return {};
      return {.verdict = failure(
                  fmt::format("mpirun (pid {}) was frozen for {} s (resources.stall_seconds)", pid_,
                              stall_seconds_),
                  true)};
    }
    if (!processes_are_gone(seconds)) return {Phase::kEnding};
    std::error_code ignored;
    fs::remove_all(scratch_, ignored);
    return {Phase::kGone,
            "mpirun " + (wait_status_ ? describe_wait_status(*wait_status_) : "ended"),
            std::nullopt, wait_status_ && WIFEXITED(*wait_status_)};
  }

  bool identify(v1::Launch& launch) const override {
    if (launch.pid() == pid_) return false;
    launch.set_pid(pid_);
    return true;
  }

 private:
  [[nodiscard]] ProcessSession session() const { return {pid_, mark_}; }

  void check_mpirun(double seconds) {
    const ProcessSession::Leader leader = session().leader();
    if (is_own_child_) wait_status_ = children_.take_status(pid_);
    mpirun_is_gone_ =
        is_own_child_ ? wait_status_.has_value() : leader == ProcessSession::Leader::kGone;
    frozen_for_ = leader == ProcessSession::Leader::kStopped ? frozen_for_ + seconds : 0;
  }

  [[nodiscard]] bool processes_are_gone(double seconds) {
    ending_for_ += seconds;
    if (mpirun_is_gone_ || ending_for_ > kMpirunGraceSeconds) session().kill_all();
    if (mpirun_is_gone_ && session().is_empty()) return true;
    if (ending_for_ < kGiveUpSeconds) return false;
    spdlog::warn("attempt {}: a process in session {} outlasts SIGKILL; going on without it", mark_,
                 pid_);
    if (is_own_child_ && !mpirun_is_gone_) children_.abandon(pid_);
    return true;
  }

  const v1::DaemonConfig& config_;
  RunFolder folder_;
  Children& children_;
  std::string mark_;
  // A killed mpirun leaves its shared memory and sockets behind, so they go where we can remove
  // them.
  fs::path scratch_;
  double stall_seconds_;
  // 0 before `start`, or where the launch's daemon died first.
  pid_t pid_;

  bool is_own_child_ = false;
  bool stopping_ = false;
  bool mpirun_is_gone_ = false;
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
