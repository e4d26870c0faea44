#include "server/launch/attempt_monitor.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>

#include <algorithm>

#include "common/formats/json.h"
#include "server/launch/diagnosis.h"
#include "server/launch/mpirun.h"

namespace muond {
namespace {

constexpr double kLeastStartUpSeconds = 30;
constexpr std::int64_t kOutputBytesRead = 1 << 18;

// A failure of greater weight is more likely to be the cause of the others.
int weight_of(const v1::Failure& failure) {
  if (!failure.retry()) return 2;
  return failure.cause() == v1::Failure::UNREACHABLE ? 1 : 0;
}

}  // namespace

AttemptMonitor::AttemptMonitor(const v1::StoredRun& record, RunFolder folder,
                               std::unique_ptr<Launcher> launcher)
    : run_(record.run().id()),
      number_(record.attempts()),
      folder_(std::move(folder)),
      log_offset_(record.launch().log_offset()),
      stall_seconds_(record.run().job().resources().stall_seconds()),
      transfer_timeout_seconds_(record.run().job().resources().transfer_timeout_seconds()),
      launcher_(std::move(launcher)),
      may_not_have_started_(record.run().workers().empty() && !record.launch().has_slurm_job()) {
  for (const v1::RankPlace& place : record.launch().places()) {
    ranks_.push_back({place.host().empty() ? "its node" : place.host()});
  }
  if (record.launch().has_failure()) reported_ = record.launch().failure();
}

void AttemptMonitor::start(const v1::Attempt& attempt) {
  replace_file(folder_.attempt(), to_json(attempt, 1) + "\n", 0600);
  launcher_->start(attempt);
}

std::string AttemptMonitor::waiting_reason() const {
  // Ranks may be heard before the scheduler is next asked.
  const bool waits = status_.phase == Launcher::Phase::kSuspended ||
                     (status_.phase == Launcher::Phase::kQueued && !heard_);
  return waits ? status_.text : "";
}

std::string AttemptMonitor::trouble() const {
  return std::ranges::max(ranks_, {}, &Rank::trouble).trouble;
}

bool AttemptMonitor::hear(const v1::RankReport& report) {
  Rank& rank = ranks_.at(report.worker().rank());
  heard_ = true;
  rank.host = report.worker().host();
  rank.silence = 0;
  if (report.sequence() <= rank.sequence) return false;
  standstill_ = 0;
  rank.sequence = report.sequence();
  rank.joined = report.joined();
  rank.trouble = report.trouble();
  if (report.has_failure() && (!reported_ || weight_of(report.failure()) > weight_of(*reported_))) {
    reported_ = report.failure();
  }
  return true;
}

void AttemptMonitor::terminate(const std::string& cause) {
  if (verdict_ || status_.phase >= Launcher::Phase::kEnding) return;
  // Read now, since later output only tells of the daemon's own signals.
  verdict_ = diagnose(read_output(), reported_).value_or(failure(cause, true));
  launcher_->stop();
}

std::optional<AttemptMonitor::Ending> AttemptMonitor::poll(double seconds) {
  status_ = launcher_->poll(seconds);
  if (status_.phase == Launcher::Phase::kGone) {
    // A rank on a lost host ends itself when it next looks for this file.
    std::error_code ignored;
    fs::remove(folder_.attempt(), ignored);
    return conclude();
  }
  if (status_.verdict) terminate(status_.verdict->message());
  if (status_.phase == Launcher::Phase::kRunning && !verdict_) check_ranks(seconds);
  return std::nullopt;
}

void AttemptMonitor::check_ranks(double seconds) {
  age_ += seconds;
  if (reported_) {
    since_report_ += seconds;
    if (since_report_ > kMpirunGraceSeconds) terminate(reported_->message());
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
    // This fires after a waiting rank would have given up, since that rank can name its peer.
    terminate(fmt::format("no rank made headway for {} s (resources.transfer_timeout_seconds)",
                          transfer_timeout_seconds_));
  }
}

AttemptMonitor::Ending AttemptMonitor::conclude() const {
  try {
    if (fs::exists(folder_.outcome())) {
      auto outcome = read_json_file<v1::Progress>(folder_.outcome());
      if (outcome.attempt() == number_) return {std::move(outcome), {}};
    }
  } catch (const std::exception& error) {
    spdlog::warn("run {}: {}", run_, error.what());
    // The attempt may have ended well. The next one will find its last checkpoint.
    const auto* known = dynamic_cast<const Error*>(&error);
    if (!reported_ && !verdict_ && (known == nullptr || known->kind() == ErrorKind::kUnreachable))
      return {{}, failure_of(Error(ErrorKind::kUnreachable, error.what()))};
  }
  // A rank that passed its memory may be seen to die before the launcher says why.
  if (status_.verdict && status_.verdict->cause() == v1::Failure::OUT_OF_MEMORY)
    return {{}, *status_.verdict};
  const std::string output = read_output();
  for (const auto& cause :
       {verdict_, status_.verdict, diagnose(output, reported_, status_.rank_signal)}) {
    if (cause) return {{}, *cause};
  }
  std::string quote = last_notice(output);
  if (quote.empty() && status_.explains_itself) quote = last_words(output);
  const ErrorKind kind =
      may_not_have_started_ && !heard_ ? ErrorKind::kUnreachable : ErrorKind::kTransient;
  return {{},
          failure_of(Error(
              kind, status_.text + " before the run did" + (quote.empty() ? "" : ": " + quote)))};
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
