#include "server/launch/helper_process.h"

#include <spdlog/spdlog.h>

#include <csignal>
#include <semaphore>

#include "common/formats/text_file.h"
#include "common/process/secrets.h"
#include "core/base/hash.h"
#include "core/base/stopwatch.h"
#include "server/launch/caller.h"
#include "server/launch/process_session.h"

namespace muond {
namespace {

using namespace std::chrono_literals;

// So that a burst of submits cannot flood the host.
std::counting_semaphore<>& turns() {
  static std::counting_semaphore<> semaphore(4);
  return semaphore;
}

std::string mark_of_helpers(const DaemonHome& home) {
  return fmt::format("helper/{}/", Hasher().add(home.root().native()).hex());
}

// A process may start another while the list is being made.
void end_marked(const std::string& prefix) {
  constexpr int kMostRounds = 10;
  for (int round = 0; round < kMostRounds; ++round) {
    const std::vector<pid_t> left = marked_processes(prefix);
    if (left.empty()) return;
    for (const pid_t pid : left) ::kill(pid, SIGKILL);
  }
}

}  // namespace

HelperProcess::Turn::Turn() {
  Caller::check();
  while (!turns().try_acquire_for(50ms)) Caller::tell("waiting for the checks of other jobs");
}

HelperProcess::Turn::~Turn() { turns().release(); }

HelperProcess::HelperProcess(const DaemonHome& home, Children& children, Command command,
                             bool takes_a_turn)
    : children_(children), mark_(mark_of_helpers(home) + random_hex(8)) {
  if (takes_a_turn) turn_.emplace();
  command.environment[kMarkVariable] = mark_;
  pid_ = children_.start(command);
}

HelperProcess::~HelperProcess() {
  try {
    if (!status_) children_.abandon(pid_);
    end_marked(mark_);
  } catch (const std::exception& error) {
    spdlog::warn("a helper's processes may be left: {}", error.what());
  }
}

std::optional<int> HelperProcess::poll() {
  if (!status_) status_ = children_.take_status(pid_);
  return status_;
}

std::optional<int> HelperProcess::wait(const HelperFolder& folder, const std::string& activity,
                                       double stall_seconds) {
  constexpr double kSecondsBetweenLooks = 0.2;
  // Quicker work is done before anyone wonders.
  constexpr double kSecondsOfSilence = 10;
  const Stopwatch elapsed;
  Stopwatch since_look;
  Stopwatch since_progress;
  std::string seen;
  for (; !poll(); Caller::sleep(5ms)) {
    if (since_look.seconds() < kSecondsBetweenLooks) continue;
    since_look = {};
    const std::string told = as_utf8(folder.progress());
    if (!told.empty()) {
      Caller::tell(told);
    } else if (elapsed.seconds() > kSecondsOfSilence) {
      Caller::tell(fmt::format("{}: {:.0f} s", activity, elapsed.seconds()));
    }
    if (since_progress.seconds() < stall_seconds / 10) continue;
    std::string now = told;
    for (const pid_t pid : marked_processes(mark_)) now += activity_of(pid);
    if (std::exchange(seen, now) != now) since_progress = {};
    if (since_progress.seconds() > stall_seconds) return std::nullopt;
  }
  Caller::tell("");
  return status_;
}

void HelperProcess::end_orphans(const DaemonHome& home) { end_marked(mark_of_helpers(home)); }

}  // namespace muond
