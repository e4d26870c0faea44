#pragma once

#include <functional>
#include <optional>

#include "common/formats/run_folder.h"
#include "common/formats/series_file.h"
#include "worker/report/event_file.h"

namespace muond {

// The copies of a run's metrics that the dashboard and TensorBoard read. A failure here only warns:
// that file is left alone until `mend` makes it again from the journals.
class SideFiles {
 public:
  using Warn = std::function<void(const std::string& topic, const std::string& message)>;

  SideFiles(RunFolder folder, int attempt, Warn warn)
      : folder_(std::move(folder)), attempt_(attempt), warn_(std::move(warn)) {}

  // Each of these follows the same change to the journals.
  void begin(std::int64_t step);
  void add(const v1::StepMetrics& row);
  void add(const v1::ParameterStats& row);
  void replace_last(const v1::StepMetrics& row);

  // `step` is the last one recorded.
  void mend(std::int64_t step);

 private:
  void follow_series(std::int64_t step);
  EventFile& open_events(std::int64_t step);
  template <typename Writer, typename Work>
  void guarded(std::optional<Writer>& writer, Work work);

  RunFolder folder_;
  int attempt_;
  Warn warn_;
  // Each is empty after a failure.
  std::optional<SeriesWriter> series_;
  std::optional<EventFile> events_;
};

}  // namespace muond
