#pragma once

#include <array>
#include <map>
#include <optional>
#include <vector>

#include "common/formats/run_folder.h"
#include "core/base/file.h"
#include "muond/v1/run.pb.h"

// A copy of a run's metrics as rows of fixed size, from which a million steps can be charted at
// once. It is only a cache: it is never synced, and each attempt mends it from metrics.jsonl.
namespace muond {

class SeriesWriter {
 public:
  explicit SeriesWriter(RunFolder folder);

  // Makes the files hold the rows that the metrics have up to `step`, which is their last.
  void follow(std::int64_t step);
  void append(const v1::StepMetrics& row);

 private:
  RunFolder folder_;
  File file_;
  // A task's own scalars, one to a row. Other runs have no such file.
  std::optional<File> scalars_;
};

// By metric: (step, value) points. The steps are cut into at most `buckets` runs, and each gives
// its least and its greatest value, so no spike is lost. `@seconds` and `@tokens` are
// the sums over the run's own steps so far. Safe beside a writer.
[[nodiscard]] std::map<std::string, std::vector<std::pair<std::int64_t, float>>> read_series(
    const RunFolder& folder, std::int64_t buckets);

}  // namespace muond
