#include "server/launch/attempt_monitor.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>

#include <algorithm>
#include <csignal>

#include "common/json.h"
#include "server/launch/mpirun.h"

namespace muond {
namespace {

// mpirun ends its ranks, on other hosts too, within about a second of a failure or a SIGTERM.
constexpr double kLauncherGraceSeconds = 2;
// A process that outlasts SIGKILL by this much is stuck in the kernel, and cannot write.
constexpr double kGiveUpSeconds = 30;
constexpr double kLeastStartUpSeconds = 30;
constexpr std::int64_t kOutputBytesRead = 1 << 18;

}  // namespace

AttemptMonitor::AttemptMonitor(const v1::StoredRun& record, RunFolder folder, Children& children)
    : run_(record.run().id()),
      number_(record.attempts()),
      folder_(std::move(folder)),
      log_offset_(record.launch().log_offset()),
      stall_seconds_(record.run().job().resources().stall_seconds()),
      transfer_timeout_seconds_(record.run().job().resources().transfer_timeout_seconds()),
      children_(children),
      pid_(record.launch().pid()),
      session_(pid_, attempt_mark(run_, number_)) {
  for (const v1::RankPlace& place : record.launch().places()) ranks_.push_back({place.host()});
  if (record.launch().has_failure()) reported_ = record.launch().failure();
}

// A killed mpirun leaves its shared memory and sockets behind, so they go where we can remove them.
std::filesystem::path AttemptMonitor::scratch() const {
  return fmt::format("/dev/shm/muond-{}-{}", run_, number_);
}

pid_t AttemptMonitor::start(const v1::DaemonConfig& config, const v1::Attempt& attempt) {
  replace_file(folder_.attempt(), to_json(attempt, 1) + "\n", 0600);
  const bool has_scratch = ::mkdir(scratch().c_str(), 0700) == 0;
  pid_ = children_.start(mpirun_command(config, attempt, folder_, has_scratch ? scratch() : ""));
  session_ = ProcessSession(pid_, attempt_mark(run_, number_));
  is_own_child_ = true;
  return pid_;
}

bool AttemptMonitor::hear(const v1::RankReport& report) {
  Rank& rank = ranks_.at(report.worker().rank());
  rank.silence = 0;
  if (report.sequence() <= rank.sequence) return false;
  standstill_ = 0;
  rank.sequence = report.sequence();
  rank.joined = report.joined();
  if (report.has_failure() && (!reported_ || (reported_->retry() && !report.failure().retry()))) {
    reported_ = report.failure();
  }
  return true;
}

void AttemptMonitor::terminate(const std::string& cause) {
  if (verdict_ || launcher_is_gone_) return;
  // Now, since from here on the output is about our own signals.
  verdict_ = diagnose(read_output(), reported_);
  if (!verdict_) {
    verdict_.emplace().set_message(cause);
    verdict_->set_retry(true);
  }
  session_.signal_leader(SIGTERM);
  session_.signal_leader(SIGCONT);
}

std::optional<AttemptMonitor::Ending> AttemptMonitor::poll(double seconds) {
  age_ += seconds;
  if (!launcher_is_gone_) check_launcher(seconds);
  if (!launcher_is_gone_ && !verdict_) check_ranks(seconds);
  if (!(launcher_is_gone_ || verdict_) || !processes_are_gone(seconds)) return std::nullopt;

  std::error_code ignored;
  fs::remove_all(scratch(), ignored);
  // A rank on a lost host ends itself when it next looks for this file.
  fs::remove(folder_.attempt(), ignored);
  return conclude();
}

void AttemptMonitor::check_launcher(double seconds) {
  const ProcessSession::Leader leader = session_.leader();
  if (!is_own_child_) {
    launcher_is_gone_ = leader == ProcessSession::Leader::kGone;
  } else if (const std::optional<int> status = children_.take_status(pid_)) {
    launcher_is_gone_ = true;
    launcher_fate_ = describe_wait_status(*status);
  }
  launcher_stopped_for_ =
      leader == ProcessSession::Leader::kStopped ? launcher_stopped_for_ + seconds : 0;
  if (launcher_stopped_for_ > stall_seconds_) {
    terminate(fmt::format("mpirun (pid {}) was frozen for {} s (resources.stall_seconds)", pid_,
                          stall_seconds_));
  }
}

void AttemptMonitor::check_ranks(double seconds) {
  if (reported_) {
    since_report_ += seconds;
    if (since_report_ > kLauncherGraceSeconds) terminate(reported_->message());
    return;
  }
  // Loading LibTorch from a cold disk is slow, and comes before a rank's first report.
  const double start_up_seconds = std::max(kLeastStartUpSeconds, 3 * stall_seconds_);
  for (Rank& rank : ranks_) rank.silence += seconds;
  standstill_ += seconds;
  const auto name = [&](auto rank) {
    return fmt::format("rank {} on {}", rank - ranks_.begin(), rank->host);
  };

  const auto frozen = std::ranges::max_element(
      ranks_, {}, [](const Rank& rank) { return rank.joined ? rank.silence : 0; });
  if (frozen->joined && frozen->silence > stall_seconds_) {
    terminate(fmt::format("{} gave no sign of life for {} s (resources.stall_seconds)",
                          name(frozen), stall_seconds_));
  } else if (age_ > start_up_seconds && !std::ranges::all_of(ranks_, &Rank::joined)) {
    terminate(fmt::format("{} did not join the other ranks within {} s",
                          name(std::ranges::max_element(ranks_, {}, &Rank::silence)),
                          start_up_seconds));
  } else if (frozen->joined && standstill_ > transfer_timeout_seconds_ + stall_seconds_) {
    // Later than a waiting rank gives up, since that one can name its peer.
    terminate(fmt::format("no rank made headway for {} s (resources.transfer_timeout_seconds)",
                          transfer_timeout_seconds_));
  }
}

bool AttemptMonitor::processes_are_gone(double seconds) {
  ending_for_ += seconds;
  if (launcher_is_gone_ || ending_for_ > kLauncherGraceSeconds) session_.kill_all();
  if (launcher_is_gone_ && session_.is_empty()) return true;
  if (ending_for_ < kGiveUpSeconds) return false;
  spdlog::warn("run {}: a process in session {} outlasts SIGKILL; going on without it", run_, pid_);
  if (is_own_child_ && !launcher_is_gone_) children_.abandon(pid_);
  return true;
}

AttemptMonitor::Ending AttemptMonitor::conclude() const {
  Ending ending;
  try {
    if (fs::exists(folder_.outcome())) {
      auto outcome = read_json_file<v1::Progress>(folder_.outcome());
      if (outcome.attempt() == number_) return {std::move(outcome), {}};
    }
  } catch (const std::exception& error) {
    spdlog::warn("run {}: {}", run_, error.what());
  }
  const std::string output = read_output();
  if (const auto cause = verdict_ ? verdict_ : diagnose(output, reported_)) return {{}, *cause};
  ending.failure.set_retry(true);
  const bool explains_itself = launcher_fate_.starts_with("exited") && !output.empty();
  ending.failure.set_message(fmt::format("mpirun {} before the run did{}", launcher_fate_,
                                         explains_itself ? ": " + last_words(output) : ""));
  return ending;
}

std::string AttemptMonitor::read_output() const {
  try {
    const File log(folder_.log(), O_RDONLY);
    return log.read_at(std::max(log_offset_, log.size() - kOutputBytesRead), kOutputBytesRead);
  } catch (const std::exception&) {
    return {};
  }
}

}  // namespace muond
