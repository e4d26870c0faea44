#pragma once

#include <array>
#include <map>
#include <vector>

#include "core/base/file.h"
#include "muond/v1/run.pb.h"

// A copy of a run's metrics as rows of fixed size, from which a million steps can be charted at
// once. It is only a cache: it is never synced, and each attempt mends it from metrics.jsonl.
namespace muond {

class SeriesWriter {
 public:
  explicit SeriesWriter(const fs::path& path);

  // Makes the file hold the rows that `metrics` has up to `step`, which is its last.
  void follow(const fs::path& metrics, std::int64_t step);
  void append(const v1::StepMetrics& row);

 private:
  File file_;
};

// By metric: (step, value) points. The steps are cut into at most `buckets` runs, and each gives
// its least and its greatest value, so no spike is lost. Safe beside a writer.
[[nodiscard]] std::map<std::string, std::vector<std::pair<std::int64_t, float>>> read_series(
    const fs::path& path, std::int64_t buckets);

}  // namespace muond
