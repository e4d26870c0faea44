#include "server/runs/tools/trackers.h"

#include <fmt/ranges.h>
#include <spdlog/spdlog.h>

#include "common/formats/keys.h"
#include "server/launch/caller.h"
#include "server/launch/diagnosis.h"
#include "server/runs/store/outside_states.h"
#include "server/runs/store/run_state.h"

namespace muond {

using namespace std::chrono_literals;

// One tracker's helper.
class Trackers::Sender {
 public:
  Sender(const Trackers& trackers, std::string name)
      : trackers_(trackers), name_(std::move(name)) {}

  void tend(const Runs& runs) {
    // The next run of a sweep is seconds away, and a tracker's client is slow to load.
    constexpr double kLingerSeconds = 20;
    constexpr double kLongestWaitSeconds = 60;
    if (!runs.empty()) since_work_ = {};
    if (since_work_.seconds() > kLingerSeconds) process_.reset();
    if (!process_ && (runs.empty() || since_failure_.seconds() < seconds_to_wait_)) return;
    try {
      keep_going(runs);
    } catch (const std::runtime_error& error) {
      process_.reset();
      since_failure_ = {};
      seconds_to_wait_ = std::clamp(2 * seconds_to_wait_, 1.0, kLongestWaitSeconds);
      spdlog::warn("{} is behind: {}", name_, error.what());
      for (const auto& [id, ending] : runs)
        set_tracker_problem(RunFolder(trackers_.home_.runs() / id), name_, error.what());
    }
  }

 private:
  void keep_going(const Runs& runs) {
    if (!process_) scratch_ = std::make_unique<ScratchFolder>(trackers_.home_);
    if (!process_ || runs != told_) {
      v1::HelperRequest request;
      request.mutable_report()->set_tracker(name_);
      request.mutable_report()->set_home(trackers_.home_.root());
      request.mutable_report()->mutable_runs()->insert(runs.begin(), runs.end());
      HelperFolder(*scratch_ / "").write(request);
      told_ = runs;
    }
    if (!process_) {
      std::vector<std::string> program = trackers_.helper_.in_own_python("muond._trackers");
      program.emplace_back(*scratch_ / "");
      process_ = std::make_unique<HelperProcess>(trackers_.home_, trackers_.children_,
                                                 Command{program, {}, *scratch_ / "output"},
                                                 /*takes_a_turn=*/false);
    }
    const std::optional<int> status = process_->poll();
    if (!status) return;
    // Only the helper's own account is passed on, since it leaves credentials out of that.
    const std::optional<v1::Failure> failure = diagnose(read_file(*scratch_ / "output"));
    throw Error(ErrorKind::kTransient,
                failure ? failure->message() : "its helper " + describe_wait_status(*status));
  }

  const Trackers& trackers_;
  std::string name_;
  std::unique_ptr<ScratchFolder> scratch_;
  std::unique_ptr<HelperProcess> process_;
  Runs told_;
  Stopwatch since_work_;
  Stopwatch since_failure_;
  double seconds_to_wait_ = 0;
};

void Trackers::start() {
  thread_ = std::jthread([this](const std::stop_token& stop) { follow(stop); });
}

void Trackers::hear(const v1::StoredRun& record) {
  const v1::Run& run = record.run();
  // The original of a paused copy may still be training.
  if (record.is_paused_copy() || (run.state() == v1::Run::queued && record.attempts() == 0)) return;
  const std::scoped_lock lock(mutex_);
  for (auto& [name, runs] : owed_) runs.erase(run.id());
  for (const std::string& name : run.job().report_to()) {
    owed_[name][run.id()] = ending_of(record);
    since_last_success_ = {};
  }
}

bool Trackers::is_busy() const {
  constexpr double kPatienceSeconds = 3600;
  const std::scoped_lock lock(mutex_);
  return since_last_success_.seconds() < kPatienceSeconds &&
         std::ranges::any_of(owed_, [](const auto& entry) { return !entry.second.empty(); });
}

void Trackers::wait_for_endings() const {
  constexpr double kPatienceSeconds = 30;
  const auto is_sending = [&] {
    std::unique_lock lock(mutex_);
    const std::map<std::string, Runs> owed = owed_;
    lock.unlock();
    for (const auto& [name, runs] : owed) {
      for (const auto& [id, ending] : runs) {
        if (!ending.empty() && tracker_state(RunFolder(home_.runs() / id), name).problem().empty())
          return true;
      }
    }
    return false;
  };
  for (const Stopwatch waited; is_sending() && waited.seconds() < kPatienceSeconds;)
    Caller::sleep(100ms);
}

v1::Run Trackers::report(const v1::ReportRunRequest& request, Supervisor& supervisor) const {
  const v1::Run run = supervisor.get(request.run()).run();
  const auto& given = request.trackers().empty() ? run.job().report_to() : request.trackers();
  const auto& known = key_of(*v1::Job::descriptor()->FindFieldByName("report_to")).choices();
  if (given.empty()) {
    fail(ErrorKind::kInvalid, "run {} has no report_to; add `--to {}`", run.id(),
         fmt::join(known, "` or `--to "));
  }
  for (const std::string& name : given) {
    if (std::ranges::count(known, name) == 0)
      fail(ErrorKind::kInvalid, "--to takes {}, not {:.100}", fmt::join(known, " or "), name);
    helper_.check_tracker(name, Origins("--to"));
  }
  // The tracker is then asked what it has, since it may be another server by now.
  for (const std::string& name : given) fs::remove(RunFolder(run.run_dir()).tracker(name));
  return supervisor.amend(run.id(), [&](v1::StoredRun& record) {
    v1::Job& job = *record.mutable_run()->mutable_job();
    record.clear_is_paused_copy();
    for (const std::string& name : given) {
      if (std::ranges::count(job.report_to(), name) == 0) job.add_report_to(name);
    }
  });
}

std::map<std::string, Trackers::Runs> Trackers::owed_now() {
  std::unique_lock lock(mutex_);
  std::map<std::string, Runs> owed = owed_;
  // The files are read without the lock, which the supervisor waits for.
  lock.unlock();
  for (auto& [name, runs] : owed) {
    for (const auto& [id, ending] : Runs(runs)) {
      const RunFolder folder(home_.runs() / id);
      const v1::TrackerState state = tracker_state(folder, name);
      std::error_code unreachable;
      const bool is_done = (!fs::exists(folder.root(), unreachable) && !unreachable) ||
                           (!ending.empty() && state.ending() == ending);
      const std::scoped_lock again(mutex_);
      if (state.problem().empty()) since_last_success_ = {};
      if (!is_done) continue;
      const auto latest = owed_[name].find(id);
      if (latest != owed_[name].end() && latest->second == ending) owed_[name].erase(latest);
      runs.erase(id);
    }
  }
  return owed;
}

void Trackers::follow(const std::stop_token& stop) {
  const std::stop_callback on_stop(stop, [&] { wake_.ring(); });
  std::map<std::string, Sender> senders;
  for (; !stop.stop_requested(); wake_.wait(250ms)) {
    for (const auto& [name, runs] : owed_now())
      senders.try_emplace(name, *this, name).first->second.tend(runs);
  }
}

}  // namespace muond
