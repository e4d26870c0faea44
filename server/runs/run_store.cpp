#include "server/runs/run_store.h"

#include <SQLiteCpp/Database.h>
#include <SQLiteCpp/Statement.h>
#include <SQLiteCpp/Transaction.h>
#include <fcntl.h>

#include <algorithm>
#include <limits>

#include "core/base/fail.h"
#include "core/base/wording.h"
#include "server/schema/scalars.h"

namespace muond {
namespace {

constexpr int kUsualPage = 100;
constexpr int kLargestPage = 1000;
// Each label filter deepens the query's expression, which SQLite limits to 1,000.
constexpr int kMostFilters = 100;

// Entry n takes a database from format n to format n + 1. A released entry never changes.
constexpr std::array<const char*, kStoreFormatVersion> kMigrations{R"sql(
  CREATE TABLE runs (
    position INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    state INTEGER NOT NULL,  -- muond.v1.Run.State
    request_id TEXT UNIQUE,
    record BLOB NOT NULL     -- muond.v1.StoredRun
  );
  CREATE INDEX runs_by_state ON runs (state, position);
  CREATE TABLE labels (
    run TEXT NOT NULL REFERENCES runs (id) ON DELETE CASCADE,
    name TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (run, name)
  ) WITHOUT ROWID;
)sql"};

// Parses the current row of a query whose first column is `record`.
v1::StoredRun record_of(SQLite::Statement& query) {
  const SQLite::Column column = query.getColumn(0);
  v1::StoredRun record;
  if (!record.ParseFromArray(column.getBlob(), column.getBytes())) {
    throw SQLite::Exception("a run's record is damaged");
  }
  return record;
}

}  // namespace

template <typename Work>
auto RunStore::guarded(Work work) const {
  const std::scoped_lock lock(mutex_);
  try {
    return work();
  } catch (const SQLite::Exception& error) {
    fail(ErrorKind::kStorage, "cannot use {}: {}", path_.string(), error.what());
  }
}

RunStore::RunStore(fs::path path) : path_(std::move(path)) {
  // It holds the workers' tokens. SQLite gives its journal the same mode.
  std::ignore = File(path_, O_RDONLY | O_CREAT, 0600);
  guarded([&] {
    database_ = std::make_unique<SQLite::Database>(path_.string(), SQLite::OPEN_READWRITE, 5000);
    const int version = database_->execAndGet("PRAGMA user_version").getInt();
    if (version > kStoreFormatVersion) {
      fail(ErrorKind::kRefused,
           "{} has format {}, newer than the format {} that this muond knows; upgrade muond to "
           "open it",
           path_.string(), version, kStoreFormatVersion);
    }
    // Unlike WAL, this journal works on a network file system, and keeps its space on a full disk.
    database_->exec(
        "PRAGMA journal_mode = PERSIST; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON");
    for (int from = version; from < kStoreFormatVersion; ++from) {
      SQLite::Transaction transaction(*database_);
      database_->exec(kMigrations.at(from));
      database_->exec(fmt::format("PRAGMA user_version = {}", from + 1));
      transaction.commit();
      sync_directory(path_.parent_path());
    }
  });
}

RunStore::~RunStore() = default;

void RunStore::put(const v1::StoredRun& record) {
  const v1::Run& run = record.run();
  const std::string bytes = record.SerializeAsString();
  guarded([&] {
    SQLite::Transaction transaction(*database_);
    SQLite::Statement upsert(
        *database_,
        "INSERT INTO runs (id, state, request_id, record) VALUES (?, ?, NULLIF(?, ''), ?) "
        "ON CONFLICT (id) DO UPDATE SET state = excluded.state, record = excluded.record");
    upsert.bind(1, run.id());
    upsert.bind(2, static_cast<int>(run.state()));
    upsert.bind(3, record.request_id());
    upsert.bind(4, bytes.data(), static_cast<int>(bytes.size()));
    upsert.exec();

    SQLite::Statement clear(*database_, "DELETE FROM labels WHERE run = ?");
    clear.bind(1, run.id());
    clear.exec();
    for (const auto& [name, value] : run.labels()) {
      SQLite::Statement label(*database_, "INSERT INTO labels VALUES (?, ?, ?)");
      label.bind(1, run.id());
      label.bind(2, name);
      label.bind(3, value);
      label.exec();
    }
    transaction.commit();
  });
}

void RunStore::remove(const std::string& id) {
  guarded([&] {
    SQLite::Statement statement(*database_, "DELETE FROM runs WHERE id = ?");
    statement.bind(1, id);
    statement.exec();
  });
}

v1::StoredRun RunStore::get(const std::string& prefix) const {
  if (prefix.empty()) fail(ErrorKind::kInvalid, "name a run; `muonctl list` shows them");
  return guarded([&] {
    SQLite::Statement query(*database_,
                            "SELECT record FROM runs WHERE id >= ?1 AND id < ?1 || '~' LIMIT 4");
    query.bind(1, prefix);
    v1::StoredRun record;
    std::vector<std::string> ids;
    while (query.executeStep()) ids.push_back((record = record_of(query)).run().id());
    if (ids.empty()) {
      fail(ErrorKind::kNotFound, "there is no run {:.100}; `muonctl list` shows the runs' ids",
           prefix);
    }
    if (ids.size() > 1) {
      fail(ErrorKind::kInvalid, "several runs start with {}, such as {}; give more of the id",
           prefix, first_few(ids, 4));
    }
    return record;
  });
}

std::optional<v1::StoredRun> RunStore::find_request(const std::string& request_id) const {
  return guarded([&] {
    SQLite::Statement query(*database_, "SELECT record FROM runs WHERE request_id = ?");
    query.bind(1, request_id);
    return query.executeStep() ? std::optional(record_of(query)) : std::nullopt;
  });
}

std::vector<v1::StoredRun> RunStore::unfinished() const {
  return guarded([&] {
    SQLite::Statement query(*database_, "SELECT record FROM runs WHERE state BETWEEN ? AND ?");
    query.bind(1, static_cast<int>(v1::Run::queued));
    query.bind(2, static_cast<int>(v1::Run::pausing));
    std::vector<v1::StoredRun> records;
    while (query.executeStep()) records.push_back(record_of(query));
    return records;
  });
}

v1::ListRunsResponse RunStore::list(const v1::ListRunsRequest& request) const {
  const int size =
      request.page_size() > 0 ? std::min(request.page_size(), kLargestPage) : kUsualPage;
  const std::optional<std::int64_t> before = request.page_token().empty()
                                                 ? std::numeric_limits<std::int64_t>::max()
                                                 : parse_integer(request.page_token());
  if (!before) fail(ErrorKind::kInvalid, "page_token is not one that ListRuns returned");
  if (request.labels_size() > kMostFilters) {
    fail(ErrorKind::kInvalid, "a listing takes at most {} labels", kMostFilters);
  }

  std::string sql = "SELECT record, position FROM runs WHERE position < ?";
  if (request.state() != v1::Run::unspecified) sql += " AND state = ?";
  for (int label = 0; label < request.labels_size(); ++label) {
    sql += " AND EXISTS (SELECT 1 FROM labels WHERE run = id AND name = ? AND value = ?)";
  }
  return guarded([&] {
    SQLite::Statement query(*database_, sql + " ORDER BY position DESC");
    int index = 0;
    query.bind(++index, *before);
    if (request.state() != v1::Run::unspecified)
      query.bind(++index, static_cast<int>(request.state()));
    for (const auto& [name, value] : request.labels()) {
      query.bind(++index, name);
      query.bind(++index, value);
    }
    v1::ListRunsResponse page;
    for (std::string last; query.executeStep(); last = query.getColumn(1).getString()) {
      if (page.runs_size() == size) {
        page.set_next_page_token(last);
        break;
      }
      v1::Run& run = *page.add_runs();
      run.Swap(record_of(query).mutable_run());
      run.clear_job();
    }
    return page;
  });
}

}  // namespace muond
