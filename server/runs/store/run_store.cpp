#include "server/runs/store/run_store.h"

#include <SQLiteCpp/Database.h>
#include <SQLiteCpp/Statement.h>
#include <SQLiteCpp/Transaction.h>
#include <fcntl.h>
#include <google/protobuf/util/message_differencer.h>
#include <sqlite3.h>

#include <algorithm>
#include <limits>

#include "common/formats/upgrade.h"
#include "core/base/fail.h"
#include "core/base/wording.h"
#include "server/schema/scalars.h"

namespace muond {
namespace {

// Short, since the supervisor stands still meanwhile.
constexpr int kBusyMilliseconds = 50;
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
    throw SQLite::Exception("a run's record is damaged", SQLITE_MISMATCH);
  }
  upgrade(record);
  return record;
}

std::vector<v1::StoredRun> records_of(SQLite::Statement& query) {
  std::vector<v1::StoredRun> records;
  while (query.executeStep()) records.push_back(record_of(query));
  return records;
}

std::optional<v1::StoredRun> read_row(SQLite::Database& database, const std::string& id) {
  SQLite::Statement query(database, "SELECT record FROM runs WHERE id = ?");
  query.bind(1, id);
  return query.executeStep() ? std::optional(record_of(query)) : std::nullopt;
}

void write_row(SQLite::Database& database, const std::string& id,
               const std::optional<v1::StoredRun>& record) {
  SQLite::Statement clear(
      database, record ? "DELETE FROM labels WHERE run = ?" : "DELETE FROM runs WHERE id = ?");
  clear.bind(1, id);
  clear.exec();
  if (!record) return;

  const std::string bytes = record->SerializeAsString();
  SQLite::Statement upsert(
      database,
      "INSERT INTO runs (id, state, request_id, record) VALUES (?, ?, NULLIF(?, ''), ?) "
      "ON CONFLICT (id) DO UPDATE SET state = excluded.state, record = excluded.record");
  upsert.bind(1, id);
  upsert.bind(2, static_cast<int>(record->run().state()));
  upsert.bind(3, record->request_id());
  upsert.bind(4, bytes.data(), static_cast<int>(bytes.size()));
  upsert.exec();
  for (const auto& [name, value] : record->run().labels()) {
    SQLite::Statement label(database, "INSERT INTO labels VALUES (?, ?, ?)");
    label.bind(1, id);
    label.bind(2, name);
    label.bind(3, value);
    label.exec();
  }
}

void restore_row(SQLite::Database& database, const std::string& id,
                 const std::optional<v1::StoredRun>& before) {
  const std::optional<v1::StoredRun> now = read_row(database, id);
  const bool is_same = now && before
                           ? google::protobuf::util::MessageDifferencer::Equals(*now, *before)
                           : !now && !before;
  if (!is_same) write_row(database, id, before);
}

std::unique_ptr<SQLite::Database> open_database(const fs::path& path) {
  auto database =
      std::make_unique<SQLite::Database>(path.string(), SQLite::OPEN_READWRITE, kBusyMilliseconds);
  const int version = database->execAndGet("PRAGMA user_version").getInt();
  if (version > kStoreFormatVersion) {
    fail(ErrorKind::kRefused,
         "{} has format {}, newer than the format {} that this muond knows; upgrade muond to "
         "open it",
         path.string(), version, kStoreFormatVersion);
  }
  // Unlike WAL, this journal works on a network file system, and keeps its space on a full disk.
  database->exec(
      "PRAGMA journal_mode = PERSIST; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON");
  for (int from = version; from < kStoreFormatVersion; ++from) {
    SQLite::Transaction transaction(*database);
    database->exec(kMigrations.at(from));
    database->exec(fmt::format("PRAGMA user_version = {}", from + 1));
    transaction.commit();
    sync_directory(path.parent_path());
  }
  return database;
}

void check_pages(SQLite::Database& database) {
  const std::string verdict = database.execAndGet("PRAGMA quick_check(1)").getString();
  if (verdict != "ok") throw SQLite::Exception(verdict.c_str(), SQLITE_CORRUPT);
}

// SQLite also calls a database corrupt when a read of it fails.
bool is_proven_damaged(const fs::path& path) {
  try {
    check_pages(*open_database(path));
    return false;
  } catch (const SQLite::Exception& error) {
    std::ignore = read_file(path);
    return error.getErrorCode() == SQLITE_CORRUPT || error.getErrorCode() == SQLITE_NOTADB;
  }
}

}  // namespace

void RunStore::fail_with(int code, const std::string& message) const {
  database_.reset();
  if (code == SQLITE_BUSY)
    fail(ErrorKind::kTransient, "another process has {} locked", path_.string());
  if (code == SQLITE_MISMATCH ||
      ((code == SQLITE_CORRUPT || code == SQLITE_NOTADB) && is_proven_damaged(path_))) {
    fail(ErrorKind::kDamaged,
         "{} is damaged ({}); `muond --recover` rebuilds it from the run folders", path_.string(),
         message);
  }
  fail(ErrorKind::kUnreachable, "cannot use {}: {}", path_.string(), message);
}

template <typename Work>
auto RunStore::guarded(Work work) const {
  const std::scoped_lock lock(mutex_);
  try {
    if (!database_) database_ = open_database(path_);
    if (!undo_.empty()) {
      SQLite::Transaction transaction(*database_);
      for (const auto& [id, before] : undo_) restore_row(*database_, id, before);
      transaction.commit();
      undo_.clear();
    }
    return work();
  } catch (const SQLite::Exception& error) {
    fail_with(error.getErrorCode(), error.what());
  }
}

RunStore::RunStore(fs::path path) : path_(std::move(path)) {
  // The database holds the workers' tokens. SQLite gives its journal the same mode.
  std::ignore = File(path_, O_RDONLY | O_CREAT, 0600);
  once_unlocked([&] { guarded([&] { check_pages(*database_); }); });
}

RunStore::~RunStore() = default;

void RunStore::change(const Rows& rows) {
  guarded([&] {
    SQLite::Transaction transaction(*database_);
    for (const auto& [id, record] : rows) {
      undo_.emplace_back(id, read_row(*database_, id));
      write_row(*database_, id, record);
    }
    transaction.commit();
    undo_.clear();
  });
}

void RunStore::put_all(std::span<const v1::StoredRun> records) {
  Rows rows;
  for (const v1::StoredRun& record : records) rows.emplace_back(record.run().id(), record);
  change(rows);
}

void RunStore::remove(const std::string& id) { change({{id, std::nullopt}}); }

v1::StoredRun RunStore::get(const std::string& run) const {
  constexpr std::size_t kMostShown = 4;
  if (run.empty()) fail(ErrorKind::kInvalid, "name a run; `muonctl list` shows them");
  // A record has its name behind the field's tag and the name's length, as this message has.
  v1::Run named;
  named.set_name(run);
  const std::string field = named.SerializeAsString();
  return guarded([&] {
    if (std::optional<v1::StoredRun> exact = read_row(*database_, run)) return *exact;
    SQLite::Statement by_id(*database_,
                            "SELECT record FROM runs WHERE id >= ?1 AND id < ?1 || '~' LIMIT ?2");
    by_id.bind(1, run);
    by_id.bind(2, static_cast<int>(kMostShown));
    const std::vector<v1::StoredRun> starting = records_of(by_id);
    SQLite::Statement by_name(*database_, "SELECT record FROM runs WHERE instr(record, ?)");
    by_name.bind(1, field.data(), static_cast<int>(field.size()));
    std::vector<v1::StoredRun> found;
    while (found.size() < kMostShown && by_name.executeStep()) {
      v1::StoredRun record = record_of(by_name);
      if (record.run().name() == run) found.push_back(std::move(record));
    }
    const bool is_a_name = !found.empty();
    // The start of several ids names no run, so it is no rival to a name.
    if (!is_a_name) {
      found = starting;
    } else if (starting.size() == 1 && starting.front().run().name() != run) {
      found.push_back(starting.front());
    }
    if (found.empty())
      fail(ErrorKind::kNotFound, "there is no run {:.100}; `muonctl list` shows the runs' ids",
           run);
    if (found.size() == 1) return found.front();
    std::vector<std::string> ids;
    ids.reserve(found.size());
    for (const v1::StoredRun& record : found) ids.push_back(record.run().id());
    fail(ErrorKind::kInvalid, "several runs {} {:.100}, such as {}; give {}",
         is_a_name ? "go by" : "start with", run, first_few(ids, kMostShown),
         is_a_name ? "an id" : "more of the id");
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
    return records_of(query);
  });
}

std::vector<v1::StoredRun> RunStore::all() const {
  return guarded([&] {
    SQLite::Statement query(*database_, "SELECT record FROM runs ORDER BY position");
    return records_of(query);
  });
}

v1::ListRunsResponse RunStore::list(const v1::ListRunsRequest& request) const {
  const int size = page_size_of(request);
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
