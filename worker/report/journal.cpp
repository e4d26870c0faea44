#include "worker/report/journal.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <pthread.h>
#include <unistd.h>

#include <iostream>
#include <thread>

#include "common/formats/metrics_file.h"
#include "common/formats/text_file.h"
#include "core/base/fail.h"
#include "models/data/patience.h"

namespace muond {
namespace {

constexpr int kMostWarnings = 50;
constexpr double kSecondsBetweenLogLines = 10;
constexpr std::int64_t kStepsInTimeEstimate = 50;

// A full disk must not make a log line throw.
void log(const std::string& line) { std::cerr << line + "\n"; }

File take_writer_lock(const RunFolder& folder, double patience_seconds) {
  File lock(folder.writer_lock(), O_RDWR | O_CREAT);
  for (const Stopwatch waited; !lock.try_lock();
       std::this_thread::sleep_for(std::chrono::milliseconds(20))) {
    if (waited.seconds() < patience_seconds) continue;
    fail(ErrorKind::kTransient, "a process of an earlier attempt still holds {}",
         folder.writer_lock().string());
  }
  // A process that a task forks would share the lock, and hold it after this one has died.
  static int held = -1;
  held = lock.descriptor();
  ::pthread_atfork(nullptr, nullptr, [] {
    if (held >= 0) ::dup2(STDERR_FILENO, std::exchange(held, -1));
  });
  return lock;
}

}  // namespace

Journal::Journal(RunFolder folder, const v1::Attempt& attempt, DaemonLink& link)
    : folder_(std::move(folder)),
      link_(link),
      lock_(take_writer_lock(folder_, attempt.job().resources().stall_seconds())),
      metrics_(folder_.metrics()),
      parameters_(folder_.parameter_stats()),
      side_files_(folder_, attempt.number(), std::bind_front(&Journal::warn, this)),
      goal_(attempt.job()),
      patience_(attempt.job().training().stop_after_evaluations()),
      origin_fingerprint_(attempt.origin_fingerprint()),
      total_steps_(attempt.job().training().steps()) {
  progress_.set_attempt(attempt.number());
}

std::optional<v1::StepMetrics> Journal::begin(std::int64_t step, const v1::Environment& environment,
                                              const v1::Manifest* own) {
  const SetAside set_aside(folder_.set_aside(), progress_.attempt());
  metrics_.start_after(step, set_aside);
  parameters_.start_after(step, set_aside);
  if (fs::exists(folder_.samples()))
    samples_.emplace(folder_.samples()).start_after(step, set_aside);
  side_files_.begin(step);
  const bool has_best = own != nullptr && own->has_best() && goal_.made(own->best());
  if (has_best) {
    earlier_best_ = own->best();
  } else {
    scan_evaluated(folder_.metrics(), step - 1,
                   [&](const v1::StepMetrics& row) { goal_.advance(earlier_best_, row); });
  }
  log(fmt::format("training from step {} on {} ({}; {})", step, environment.device(),
                  environment.processor(), environment.build()));
  progress_.set_step(step);
  *progress_.mutable_environment() = environment;
  const std::vector<v1::StepMetrics> last = read_metrics(folder_.metrics(), step - 1, 1);
  if (!last.empty()) *progress_.mutable_metrics() = last.front();
  const bool is_ranked = has_best && (own->has_val_loss() || !own->val_scalars().empty());
  rank(is_ranked ? v1::StepMetrics() : progress_.metrics());
  if (last.empty() && own != nullptr && step > 0 && own->fingerprint() != origin_fingerprint_) {
    warn("lost rows",
         fmt::format(
             "{} has lost the row of step {}, and perhaps earlier ones; the run's state is whole",
             folder_.metrics().filename().string(), step));
  }
  *progress_.mutable_scalars() = progress_.metrics().scalars();
  if (progress_.metrics().has_val_loss()) progress_.set_val_loss(progress_.metrics().val_loss());
  publish();
  since_row_ = {};
  return last.empty() ? std::nullopt : std::optional(last.front());
}

void Journal::append(MetricsWriter& journal, const google::protobuf::Message& row) {
  if (const std::optional<std::string> problem = journal.append(row))
    warn("journal", *problem + "; the metrics are kept in memory until they can be written");
}

void Journal::record(const v1::StepMetrics& row) {
  if (row.step() == progress_.step()) {
    patiently([&] { metrics_.replace_last(row, row.step()); });
    side_files_.replace_last(row);
  } else {
    append(metrics_, row);
    side_files_.add(row);
    earlier_best_ = best_;
  }
  rank(row);

  const auto window = static_cast<double>(std::min(++rows_, kStepsInTimeEstimate));
  seconds_per_step_ += (std::exchange(since_row_, {}).seconds() - seconds_per_step_) / window;
  progress_.set_seconds_left(seconds_per_step_ * static_cast<double>(total_steps_ - row.step()));
  progress_.set_step(row.step());
  *progress_.mutable_metrics() = row;
  if (row.has_val_loss()) progress_.set_val_loss(row.val_loss());
  for (const auto& [name, value] : row.scalars()) (*progress_.mutable_scalars())[name] = value;
  publish();

  if (rows_ > 1 && !row.has_val_loss() && since_log_.seconds() < kSecondsBetweenLogLines) return;
  since_log_ = {};
  log(fmt::format("step {}/{}{}{}", row.step(), total_steps_,
                  row.has_loss() ? fmt::format(" loss {:.4f}", row.loss()) : "",
                  row.has_val_loss() ? fmt::format(" val_loss {:.4f}", row.val_loss()) : ""));
}

void Journal::record(const std::vector<v1::ParameterStats>& parameters) {
  for (const v1::ParameterStats& row : parameters) {
    append(parameters_, row);
    side_files_.add(row);
  }
}

void Journal::record(const v1::TextSamples& texts) {
  const std::scoped_lock lock(samples_mutex_);
  patiently([&] {
    MetricsWriter& samples = samples_ ? *samples_ : samples_.emplace(folder_.samples());
    samples.replace_last(texts, texts.step());
  });
}

void Journal::rank(const v1::StepMetrics& last_row) {
  best_ = earlier_best_;
  goal_.advance(best_, last_row);
  progress_.clear_best();
  if (best_) *progress_.mutable_best() = *best_;
}

bool Journal::has_run_out_of_patience() const {
  return patience_ > 0 && best_ && best_->evaluations_since() >= patience_;
}

void Journal::sync_metrics() {
  patiently([&] {
    const std::scoped_lock lock(samples_mutex_);
    if (samples_) samples_->sync();
  });
  patiently([&] { metrics_.sync(); });
  patiently([&] { parameters_.sync(); });
}

void Journal::saved(const v1::Checkpoint& checkpoint, std::int64_t saves_done) {
  if (progress_.checkpoint().path() != checkpoint.path()) {
    log(fmt::format("step {} is saved, with fingerprint {}", checkpoint.step(),
                    checkpoint.fingerprint()));
  }
  *progress_.mutable_checkpoint() = checkpoint;
  progress_.set_saves_done(saves_done);
  side_files_.mend(progress_.step());
  publish();
}

void Journal::warn(const std::string& topic, const std::string& message) {
  if (!topics_.insert(topic).second) return;
  log("warning: " + message);
  if (progress_.warnings_size() == kMostWarnings)
    progress_.mutable_warnings()->DeleteSubrange(0, 1);
  progress_.add_warnings(as_utf8(message));
  publish();
}

void Journal::end(v1::Run::State outcome) {
  sync_metrics();
  side_files_.mend(progress_.step());
  progress_.set_outcome(outcome);
  patiently([&] { replace_file(folder_.outcome(), to_json(progress_, 1) + "\n"); });
  log(fmt::format("{} at step {}", v1::Run::State_Name(outcome), progress_.step()));
  publish();
  link_.send();
}

// The first progress tells the daemon that start-up has ended, so none goes out before `begin`.
void Journal::publish() {
  if (!progress_.has_environment()) return;
  link_.update([&](v1::RankReport& report) { *report.mutable_progress() = progress_; });
}

}  // namespace muond
