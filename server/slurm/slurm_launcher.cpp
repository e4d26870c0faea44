#include "server/slurm/slurm_launcher.h"

#include <absl/strings/str_replace.h>
#include <fcntl.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>

#include "common/formats/daemon_home.h"
#include "server/launch/diagnosis.h"
#include "server/slurm/slurm_request.h"

namespace muond {
namespace {

// The job's command comes as arguments, so nothing is ever quoted for this shell.
constexpr std::string_view kBatchScript = "#!/bin/sh\nexec \"$@\"\n";
constexpr double kSecondsBetweenCancels = 30;

constexpr std::array kFinalStates{"BOOT_FAIL", "CANCELLED",     "COMPLETED", "DEADLINE", "FAILED",
                                  "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"};

// sbatch expands `%j` and its like, unless there is a backslash, which it then takes for an escape.
std::string as_file_pattern(const std::string& path) {
  const std::string special = path.find('\\') == std::string::npos ? "%" : "\\";
  return absl::StrReplaceAll(path, {{special, special + special}});
}

// The failure of a job that Slurm itself ended. Nothing for any other end.
std::optional<v1::Failure> verdict_on(const SlurmQueue::Job& job) {
  const auto because = [&](std::string_view cause, bool retry) {
    return failure(fmt::format("Slurm job {} {}", job.id, cause), retry);
  };
  if (job.state == "CANCELLED") {
    return because("was cancelled from outside; `muonctl resume` goes on", false);
  }
  if (job.state == "OUT_OF_MEMORY") {
    return because("ran out of memory; ask for more in slurm.sbatch_args", false);
  }
  if (job.state == "TIMEOUT") {
    return because("reached its time limit before it had saved; raise slurm.save_seconds", true);
  }
  if (job.state == "NODE_FAIL" || job.state == "BOOT_FAIL") return because("lost a node", true);
  if (job.state != "PREEMPTED") return std::nullopt;
  v1::Failure preempted = because("was preempted", true);
  preempted.set_preempted(true);
  return preempted;
}

// muond's own request for memory must fail no job that would have run without it. `apply_failure`
// changes the request by the cause.
v1::Failure again(const std::string& message, v1::Failure::Cause cause) {
  v1::Failure free = failure(message, /*retry=*/true);
  free.set_preempted(true);
  free.set_cause(cause);
  return free;
}

v1::Failure without_memory(const std::string& cause) {
  return again(cause + "; going on without asking for the memory that the plan predicts",
               v1::Failure::REFUSED);
}

// Only squeue's listing proves that there is a job, since sbatch may fail or be killed after Slurm
// has taken it. The job is found by its name, which no other attempt has.
class SlurmLauncher final : public Launcher {
 public:
  SlurmLauncher(const v1::Slurm& config, const v1::StoredRun& record, RunFolder folder,
                SlurmQueue& queue, Children& children)
      : folder_(std::move(folder)),
        queue_(queue),
        children_(children),
        name_(launch_name(record)),
        sbatch_(sbatch_resources(config, record.run().job().resources())),
        ticket_(queue.refresh()),
        id_(record.launch().slurm_job()),
        submitted_(id_ != 0) {
    sbatch_.insert(sbatch_.begin(), "sbatch");
    const std::optional<std::string> memory = sbatch_memory(config, record);
    asks_for_memory_ = memory.has_value();
    if (memory) sbatch_.push_back(*memory);
    sbatch_.insert(sbatch_.end(), config.sbatch_args().begin(), config.sbatch_args().end());
    // muond's own options come last, so that they override the config's arguments.
    sbatch_.insert(
        sbatch_.end(),
        {"--job-name=" + name_, "--no-requeue", "--export=ALL",
         fmt::format("--signal=B:USR2@{}", config.save_seconds()),
         "--chdir=" + folder_.root().string(), "--output=" + as_file_pattern(folder_.log()),
         "--open-mode=append", folder_.batch_script(), sibling_program("muond"), "--batch-job",
         folder_.root(), std::to_string(record.attempts())});
  }

  void start(const v1::Attempt& /*attempt*/) override {
    replace_file(folder_.batch_script(), kBatchScript);
  }

  void stop() override { stopping_ = true; }

  Status poll(double seconds) override {
    next_cancel_in_ -= seconds;
    if (command_) finish_command(seconds);
    // If the controller is down, sbatch's error was no refusal of the job.
    if (!queue_.trouble().empty()) refusal_.clear();
    const SlurmQueue::Jobs* jobs = command_ ? nullptr : queue_.jobs(ticket_);
    if (jobs == nullptr) return without_news();
    const auto job = jobs->find(name_);
    return job == jobs->end() ? without_job() : follow(job->second);
  }

  bool identify(v1::Launch& launch) const override {
    if (launch.slurm_job() == id_) return false;
    launch.set_slurm_job(id_);
    return true;
  }

 private:
  void finish_command(double seconds) {
    const std::optional<BackgroundCommand::Result> result = command_->poll(seconds);
    if (!result) return;
    command_.reset();
    ticket_ = queue_.refresh();
    if (submitted_) return;
    submitted_ = result->succeeded;
    if (!submitted_) refusal_ = "Slurm refused the job: " + last_words(result->output);
  }

  [[nodiscard]] Status without_news() const {
    if (stopping_ && (submitted_ || command_)) return {Phase::kEnding};
    // Should sbatch have got through after all, the job finds no attempt.json and leaves.
    if (stopping_) return {Phase::kGone};
    return {Phase::kQueued, queue_.trouble().empty() ? "waiting for Slurm" : queue_.trouble()};
  }

  Status without_job() {
    if (submitted_ || stopping_) return {Phase::kGone, "its Slurm job ended", std::nullopt, true};
    if (!refusal_.empty() && asks_for_memory_) return {Phase::kGone, "", without_memory(refusal_)};
    if (!refusal_.empty()) return {Phase::kGone, "", failure(refusal_, false)};
    command_.emplace(children_, sbatch_, kSlurmDeadlineSeconds);
    return without_news();
  }

  [[nodiscard]] bool passed_its_memory() const {
    constexpr std::int64_t kTailBytes = 1 << 12;
    if (!fs::exists(folder_.log())) return false;
    const File log(folder_.log(), O_RDONLY);
    return log.read_at(std::max<std::int64_t>(0, log.size() - kTailBytes), kTailBytes)
               .find("Exceeded job memory limit") != std::string::npos;
  }

  Status follow(const SlurmQueue::Job& job) {
    if (std::exchange(id_, job.id) != job.id) spdlog::info("{} is Slurm job {}", name_, id_);
    submitted_ = true;
    const std::string text = fmt::format("Slurm job {} is {}", id_, job.state);
    // Without cgroups, Slurm ends a job that passes its memory in another state, and only says so.
    const bool has_ended = std::ranges::count(kFinalStates, job.state) > 0;
    if (asks_for_memory_ && (job.state == "OUT_OF_MEMORY" || (has_ended && passed_its_memory())))
      return {Phase::kGone, "",
              again(text + "; asking for twice the memory", v1::Failure::OUT_OF_MEMORY), true};
    // Slurm may list a job that it has refused.
    if (asks_for_memory_ && job.state == "FAILED" && !refusal_.empty())
      return {Phase::kGone, "", without_memory(refusal_), true};
    if (asks_for_memory_ && !stopping_ && job.state == "PENDING" &&
        is_lasting_memory_limit(job.reason)) {
      held_for_memory_ = fmt::format("{} ({})", text, job.reason);
    }
    if (has_ended && !held_for_memory_.empty())
      return {Phase::kGone, "", without_memory(held_for_memory_), true};
    if (has_ended) {
      return {Phase::kGone, fmt::format("Slurm job {} ended as {}", id_, job.state),
              verdict_on(job), true};
    }
    if (job.state == "COMPLETING") return {Phase::kEnding};
    if (stopping_ || !held_for_memory_.empty()) {
      if (next_cancel_in_ <= 0) {
        command_.emplace(children_, std::vector<std::string>{"scancel", std::to_string(id_)},
                         kSlurmDeadlineSeconds);
        next_cancel_in_ = kSecondsBetweenCancels;
      }
      return stopping_ ? Status{Phase::kEnding} : Status{Phase::kQueued, held_for_memory_};
    }
    if (job.state == "RUNNING") return {};
    if (job.state == "SUSPENDED" || job.state == "STOPPED") return {Phase::kSuspended, text};
    return {Phase::kQueued, job.reason == "None" ? text : fmt::format("{} ({})", text, job.reason)};
  }

  RunFolder folder_;
  SlurmQueue& queue_;
  Children& children_;
  std::string name_;
  std::vector<std::string> sbatch_;

  // Asks the queue for a listing that began after the last sbatch or scancel.
  std::int64_t ticket_;
  std::int64_t id_;
  bool submitted_;
  bool asks_for_memory_ = false;
  bool stopping_ = false;
  std::optional<BackgroundCommand> command_;
  std::string refusal_;
  std::string held_for_memory_;
  double next_cancel_in_ = 0;
};

}  // namespace

std::unique_ptr<Launcher> make_slurm_launcher(const v1::Slurm& config, const v1::StoredRun& record,
                                              RunFolder folder, SlurmQueue& queue,
                                              Children& children) {
  return std::make_unique<SlurmLauncher>(config, record, std::move(folder), queue, children);
}

}  // namespace muond
