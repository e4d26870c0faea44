#pragma once

#include <google/protobuf/message.h>

#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "common/formats/set_aside.h"
#include "core/base/stopwatch.h"

namespace muond {

// Writes a journal that metrics_file.h reads. Rows stay in memory until they are synced, and are
// written again after any failure, so a fault that passes loses none.
class MetricsWriter {
 public:
  explicit MetricsWriter(fs::path path);

  // Call it before any other. Moves the rows after `step`, which will be computed again, aside.
  void start_after(std::int64_t step, const SetAside& set_aside);
  // The row's first field is `step`. Returns the reason if the file lags behind the rows.
  std::optional<std::string> append(const google::protobuf::Message& row);
  // Overwrites the file's row of this `step`, which is its last.
  void replace_last(const google::protobuf::Message& row, std::int64_t step);
  // Throws if the rows are not on disk; it may then be called again. Any thread may call it.
  void sync();

 private:
  // Both run under the lock.
  void write_again();
  void follow_replacement();

  fs::path path_;
  std::mutex mutex_;
  // Null after a failure.
  std::shared_ptr<File> file_;
  std::string failure_;
  Stopwatch since_failure_;
  // The file's bytes from `synced_` on.
  std::int64_t synced_ = 0;
  std::string unsynced_;
};

}  // namespace muond
