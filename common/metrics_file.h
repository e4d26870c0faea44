#pragma once

#include <cstdint>
#include <vector>

#include "common/file.h"
#include "muond/v1/run.pb.h"

// A run's metrics are one JSON line per step, in rising order, so a step is found by bisection
// and no index has to be kept in step with the file.
namespace muond {

// Returns up to `limit` of the rows after `after_step`. Safe beside a writer.
[[nodiscard]] std::vector<v1::StepMetrics> read_metrics(const fs::path& path,
                                                        std::int64_t after_step,
                                                        std::int64_t limit);

class MetricsWriter {
 public:
  explicit MetricsWriter(const fs::path& path);

  // Drops the rows after `step`, which a restart will compute again, and any torn line.
  void rewind_to(std::int64_t step);
  void append(const v1::StepMetrics& row);
  // May be called from another thread than the other two.
  void sync() { file_.sync(); }

 private:
  File file_;
};

}  // namespace muond
