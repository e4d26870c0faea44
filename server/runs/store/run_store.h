#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "core/base/error.h"
#include "core/base/file.h"
#include "core/base/stopwatch.h"
#include "muond/v1/coordinator.pb.h"
#include "muond/v1/stored_run.pb.h"

namespace SQLite {
class Database;
}

namespace muond {

inline constexpr int kStoreFormatVersion = 1;
inline constexpr int kLargestPage = 1000;

[[nodiscard]] inline int page_size_of(const v1::ListRunsRequest& request) {
  constexpr int kUsualPage = 100;
  return request.page_size() > 0 ? std::min(request.page_size(), kLargestPage) : kUsualPage;
}

// An index of the runs' records, in SQLite. A change is on disk when its call returns, and a failed
// one changes nothing. No call waits long: it throws kTransient while another process has the
// database locked, and otherwise kUnreachable or kDamaged. Thread-safe.
class RunStore {
 public:
  // Throws kRefused, without writing, for a database of a later format.
  explicit RunStore(fs::path path);
  ~RunStore();

  // Adds the run, or replaces the one with its id.
  void put(const v1::StoredRun& record) { put_all({&record, 1}); }
  // All of them, or none.
  void put_all(std::span<const v1::StoredRun> records);
  void remove(const std::string& id);

  // By id, the start of one, or name. Throws kNotFound, or kInvalid if that fits several runs.
  [[nodiscard]] v1::StoredRun get(const std::string& run) const;
  [[nodiscard]] std::optional<v1::StoredRun> find_request(const std::string& request_id) const;
  // The runs that are queued or have processes.
  [[nodiscard]] std::vector<v1::StoredRun> unfinished() const;
  [[nodiscard]] std::vector<v1::StoredRun> all() const;
  [[nodiscard]] v1::ListRunsResponse list(const v1::ListRunsRequest& request) const;

 private:
  // Runs `work` under the lock, and turns SQLite's errors into the project's.
  template <typename Work>
  auto guarded(Work work) const;
  // By id. An empty one removes the run.
  using Rows = std::vector<std::pair<std::string, std::optional<v1::StoredRun>>>;
  void change(const Rows& rows);
  [[noreturn]] void fail_with(int code, const std::string& message) const;

  fs::path path_;
  mutable std::mutex mutex_;
  // Null after an error, since a stale handle stays stale.
  mutable std::unique_ptr<SQLite::Database> database_;
  // A commit that reports a failure may have taken effect. This is what its runs were before.
  mutable Rows undo_;
};

// Runs `work` again while it finds the database locked, for up to a minute.
template <typename Work>
auto once_unlocked(Work work) {
  constexpr double kPatienceSeconds = 60;
  for (const Stopwatch waited;; std::this_thread::sleep_for(std::chrono::milliseconds(250))) {
    try {
      return work();
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kTransient || waited.seconds() > kPatienceSeconds) throw;
    }
  }
}

}  // namespace muond
