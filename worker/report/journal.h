#pragma once

#include <optional>
#include <set>
#include <string>

#include "common/formats/metrics_writer.h"
#include "common/formats/run_folder.h"
#include "common/judging/goal.h"
#include "core/base/stopwatch.h"
#include "worker/report/daemon_link.h"
#include "worker/report/side_files.h"

namespace muond {

// Rank 0's record of an attempt: the metrics in all their forms, the log, and the progress that the
// daemon sees. It holds the run folder's writer lock for as long as it lives.
class Journal {
 public:
  // Waits for an earlier attempt's rank 0 to end.
  Journal(RunFolder folder, const v1::Attempt& attempt, DaemonLink& link);

  // Goes back to `step`. `own` is the run's checkpoint there, if any. Returns that step's row, if
  // this run has one.
  std::optional<v1::StepMetrics> begin(std::int64_t step, const v1::Environment& environment,
                                       const v1::Manifest* own);

  // Records a step, in place of its earlier row if it is the last one recorded.
  void record(const v1::StepMetrics& row);
  // Call it before recording that step's row.
  void record(const std::vector<v1::ParameterStats>& parameters);
  // The same. It takes the place of that step's earlier texts.
  void record(const v1::TextSamples& texts);
  // Whether the run has had as many evaluations without a new best as it waits for.
  [[nodiscard]] bool has_run_out_of_patience() const;
  void keep_best(v1::Manifest& manifest) const {
    if (best_) *manifest.mutable_best() = *best_;
  }
  void saved(const v1::Checkpoint& checkpoint, std::int64_t saves_done);
  // Warns once per `topic`.
  void warn(const std::string& topic, const std::string& message);
  // Leaves the outcome where a daemon that is not running now will find it.
  void end(v1::Run::State outcome);

  // May be called from any thread.
  void sync_metrics();

 private:
  void append(MetricsWriter& journal, const google::protobuf::Message& row);
  void rank(const v1::StepMetrics& last_row);
  void publish();

  RunFolder folder_;
  DaemonLink& link_;
  File lock_;
  MetricsWriter metrics_;
  MetricsWriter parameters_;
  // Only a run with texts has the file.
  std::optional<MetricsWriter> samples_;
  std::mutex samples_mutex_;
  SideFiles side_files_;
  Goal goal_;
  std::int64_t patience_;
  // Before the last step that was recorded, and with it.
  std::optional<v1::Standing> earlier_best_;
  std::optional<v1::Standing> best_;
  std::string origin_fingerprint_;
  std::int64_t total_steps_;
  v1::Progress progress_;
  std::set<std::string> topics_;
  Stopwatch since_row_;
  Stopwatch since_log_;
  double seconds_per_step_ = 0;
  std::int64_t rows_ = 0;
};

}  // namespace muond
