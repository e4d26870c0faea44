#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "common/json.h"
#include "core/base/file.h"
#include "muond/v1/run.pb.h"

// A run's metrics and parameter figures are JSON lines in the order of their steps, so a step is
// found by bisection and no index has to be kept in step with the file.
namespace muond {

// Passes on the whole lines after `after_step` until `take` returns false. Safe beside a writer.
void scan_lines(const fs::path& path, std::int64_t after_step,
                const std::function<bool(std::string_view)>& take);

template <typename Row>
void scan_rows(const fs::path& path, std::int64_t after_step,
               const std::function<bool(const Row&)>& take) {
  scan_lines(path, after_step, [&](std::string_view line) {
    Row row;
    from_json(line, path.native(), row);
    return take(row);
  });
}

// Returns up to `limit` of the rows after `after_step`.
[[nodiscard]] std::vector<v1::StepMetrics> read_metrics(const fs::path& path,
                                                        std::int64_t after_step,
                                                        std::int64_t limit);

class MetricsWriter {
 public:
  explicit MetricsWriter(const fs::path& path);

  // Drops the rows after `step`, which a restart will compute again, and any torn line.
  void rewind_to(std::int64_t step);
  // Its first field is `step`.
  void append(const google::protobuf::Message& row);
  // May be called from another thread than the other two.
  void sync() { file_.sync(); }

 private:
  File file_;
};

}  // namespace muond
