#include "server/slurm/slurm_queue.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include "server/launch/diagnosis.h"

namespace muond {
namespace {

SlurmQueue::Jobs parse_jobs(const std::string& listing) {
  SlurmQueue::Jobs jobs;
  for (const absl::string_view line : absl::StrSplit(listing, '\n')) {
    const std::vector<std::string> cells = absl::StrSplit(line, absl::MaxSplits('|', 3));
    std::int64_t id = 0;
    if (cells.size() == 4 && absl::SimpleAtoi(cells[0], &id)) {
      jobs[cells[1]] = {id, cells[2], last_words(cells[3])};
    }
  }
  return jobs;
}

}  // namespace

std::int64_t SlurmQueue::refresh() {
  seconds_left_ = 0;
  return begun_ + 1;
}

const SlurmQueue::Jobs* SlurmQueue::jobs(std::int64_t ticket) const {
  return listed_ >= ticket ? &jobs_ : nullptr;
}

void SlurmQueue::poll(double seconds) {
  if (!squeue_) {
    seconds_left_ -= seconds;
    if (seconds_left_ > 0) return;
    seconds_left_ = poll_seconds_;
    ++begun_;
    squeue_.emplace(
        children_,
        std::vector<std::string>{"squeue", "--noheader", "--all", "--states=all",
                                 fmt::format("--user={}", ::getuid()), "--format=%A|%j|%T|%r"},
        kSlurmDeadlineSeconds);
  }
  const std::optional<BackgroundCommand::Result> result = squeue_->poll(seconds);
  if (!result) return;
  squeue_.reset();
  if (result->succeeded) {
    jobs_ = parse_jobs(result->output);
    listed_ = begun_;
    trouble_.clear();
  } else {
    const bool is_new = trouble_.empty();
    trouble_ = "Slurm does not answer: " + last_words(result->output);
    if (!result->started)
      trouble_ += "; put Slurm's commands (Debian: slurm-client) on the daemon's PATH";
    if (is_new) spdlog::warn("{}", trouble_);
  }
}

}  // namespace muond
