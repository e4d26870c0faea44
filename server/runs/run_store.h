#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "core/base/file.h"
#include "muond/v1/coordinator.pb.h"
#include "muond/v1/stored_run.pb.h"

namespace SQLite {
class Database;
}

namespace muond {

inline constexpr int kStoreFormatVersion = 1;

// Every run, in SQLite. A change is on disk when its call returns, and a failed one throws kStorage
// and changes nothing. Thread-safe.
class RunStore {
 public:
  // Throws kRefused, without writing, for a database of a later format.
  explicit RunStore(fs::path path);
  ~RunStore();

  // Adds the run, or replaces the one with its id.
  void put(const v1::StoredRun& record);
  void remove(const std::string& id);

  // By id or unique prefix. Throws kNotFound, or kInvalid for a prefix that several share.
  [[nodiscard]] v1::StoredRun get(const std::string& prefix) const;
  [[nodiscard]] std::optional<v1::StoredRun> find_request(const std::string& request_id) const;
  // The runs that are queued or have processes.
  [[nodiscard]] std::vector<v1::StoredRun> unfinished() const;
  [[nodiscard]] v1::ListRunsResponse list(const v1::ListRunsRequest& request) const;

 private:
  // Runs `work` under the lock, and turns SQLite's errors into the project's.
  template <typename Work>
  auto guarded(Work work) const;

  fs::path path_;
  mutable std::mutex mutex_;
  std::unique_ptr<SQLite::Database> database_;
};

}  // namespace muond
