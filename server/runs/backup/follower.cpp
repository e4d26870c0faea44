#include "server/runs/backup/follower.h"

#include "common/formats/urls.h"
#include "server/launch/caller.h"
#include "server/runs/backup/staging.h"

namespace muond {

using namespace std::chrono_literals;

void BackupFollower::start() {
  if (backups_.config().has_to())
    thread_ = std::jthread([this](const std::stop_token& stop) { follow(stop); });
}

void BackupFollower::hear(const v1::StoredRun& record) {
  if (!backups_.follows(record)) return;
  const std::string version = version_of(record, backups_.config().data());
  const std::scoped_lock lock(mutex_);
  if (std::exchange(versions_[record.run().id()], version) == version) return;
  Debt& debt = owed_[record.run().id()];
  debt.is_fresh = true;
  debt.since_change = {};
  wake_.ring();
}

bool BackupFollower::is_busy() const {
  constexpr double kPatienceSeconds = 3600;
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(owed_, [](const auto& entry) {
    return entry.second.seconds_to_wait == 0 ||
           entry.second.since_change.seconds() < kPatienceSeconds;
  });
}

void BackupFollower::follow(const std::stop_token& stop) try {
  constexpr double kLongestWaitSeconds = 60;
  const std::stop_callback on_stop(stop, [&] { wake_.ring(); });
  const Caller daemon("backup", [&] { return stop.stop_requested(); });
  // A look at a store starts a helper, and its requests cost money.
  const double seconds_between_looks = is_url(backups_.url_of("")) ? 600 : 15;
  for (Stopwatch since_look; !stop.stop_requested(); wake_.wait(250ms)) {
    std::set<std::string> due;
    if (since_look.seconds() > seconds_between_looks) {
      due = backups_.find_lost();
      Caller::tell("");
      since_look = {};
    }
    std::unique_lock lock(mutex_);
    for (const std::string& id : due) owed_[id] = {};
    for (auto& [id, debt] : owed_) {
      if (debt.since_try.seconds() < debt.seconds_to_wait) continue;
      debt.is_fresh = false;
      due.insert(id);
    }
    if (due.empty()) continue;
    lock.unlock();
    const std::set<std::string> failed = backups_.catch_up(due);
    Caller::tell("");
    lock.lock();
    due.insert(failed.begin(), failed.end());
    for (const std::string& id : due) {
      Debt& debt = owed_[id];
      debt.since_try = {};
      debt.seconds_to_wait =
          failed.contains(id) ? std::clamp(2 * debt.seconds_to_wait, 1.0, kLongestWaitSeconds) : 0;
      if (!failed.contains(id) && !debt.is_fresh) owed_.erase(id);
    }
  }
} catch (const CallerGone&) {
  return;  // The next daemon finds what is owed.
}

}  // namespace muond
