#include "server/runs/store/run_records.h"

#include <fcntl.h>
#include <google/protobuf/util/time_util.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>

#include <algorithm>

#include "common/formats/json.h"
#include "common/formats/upgrade.h"
#include "common/process/secrets.h"
#include "core/base/fail.h"
#include "core/base/wording.h"
#include "server/runs/store/named_links.h"
#include "server/runs/store/run_checkpoints.h"
#include "server/runs/store/run_state.h"

namespace muond {
namespace {

constexpr std::string_view kDoomedPrefix = ".deleting-";
constexpr std::string_view kArrivingPrefix = ".arriving-";

// A submit that was cut short leaves a folder with neither file, and no run.
bool holds_a_run(const fs::path& path) {
  const RunFolder folder(path);
  return !path.filename().native().starts_with('.') &&
         (fs::exists(folder.record()) || fs::exists(folder.log()));
}

// Nothing for a file that is absent or damaged. One that is out of reach stops the recovery.
template <typename Message>
std::optional<Message> read_if_good(const fs::path& path) {
  try {
    return read_json_file<Message>(path);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kUnreachable) throw;
    return std::nullopt;
  }
}

std::optional<v1::StoredRun> read_record(const RunFolder& folder) {
  std::optional<v1::StoredRun> record = read_if_good<v1::StoredRun>(folder.record());
  if (record) upgrade(*record);
  return record;
}

// For a folder without a record: the run as its other files tell of it.
v1::StoredRun infer_record(const RunFolder& folder) {
  v1::StoredRun record;
  v1::Run& run = *record.mutable_run();
  const std::optional<v1::Plan> plan = read_if_good<v1::Plan>(folder.plan());
  struct stat status{};
  ::stat((plan ? folder.plan() : folder.root()).c_str(), &status);
  run.mutable_created_at()->set_seconds(status.st_mtime);
  if (!plan) {
    run.set_error("its record and its plan are lost, so it can be exported but not resumed");
  } else {
    take_plan(record, *plan);
    *record.mutable_written_job() = plan->job();
    record.set_data_digest(plan->data_digest());
  }
  if (fs::exists(folder.origin())) run.mutable_forked_from();
  for (const v1::Checkpoint& saved : list_checkpoints(folder, record.run().job(), false)) {
    if (!saved.problem().empty()) continue;
    apply_checkpoint(record, saved);
    run.set_step(saved.step());
  }
  const auto outcome = read_if_good<v1::Progress>(folder.outcome());
  // Past any attempt that may have been made, so that none of its files is taken for a new one's.
  record.set_attempts((outcome ? outcome->attempt() : 0) + 1000);
  if (outcome && outcome->outcome() == v1::Run::succeeded) {
    apply_outcome(record, *outcome);
  } else {
    settle(record, plan ? v1::Run::paused : v1::Run::failed);
  }
  upgrade(record);
  add_warning(run, "its record was lost, and has been rebuilt from the other files in its folder");
  return record;
}

// The database is behind if an older one was put back, and the folder after a crash.
void take_the_newer(const DaemonHome& home, RunStore& store, const v1::StoredRun& indexed) {
  const fs::path path = RunFolder(home.runs() / indexed.run().id()).record();
  if (fs::exists(path)) {
    const std::string same = fmt::format("\"revision\": {},", indexed.revision());
    if (File(path, O_RDONLY).read_at(0, 64).find(same) != std::string::npos) return;
  }
  const std::optional<v1::StoredRun> recorded = read_record(RunFolder(path.parent_path()));
  const bool is_newer = recorded && recorded->run().id() == indexed.run().id() &&
                        recorded->revision() > indexed.revision();
  is_newer ? store.put(*recorded) : write_record(home, indexed);
}

std::map<std::string, v1::StoredRun> salvage(const fs::path& database) {
  std::map<std::string, v1::StoredRun> records;
  if (!fs::exists(database)) return records;
  try {
    for (v1::StoredRun& record : RunStore(database).all())
      records[record.run().id()] = std::move(record);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kDamaged) throw;
  }
  return records;
}

fs::path arriving_folder(const DaemonHome& home, const std::string& id) {
  return home.runs() / (std::string(kArrivingPrefix) + id);
}

void finish_arrival(const DaemonHome& home, RunStore& store, const v1::StoredRun& record) {
  const std::string& id = record.run().id();
  store.put(record);
  fs::remove_all(home.runs() / id);
  rename_durably(arriving_folder(home, id), home.runs() / id);
}

}  // namespace

void write_record(const RunFolder& folder, const v1::StoredRun& record) {
  // The record holds the workers' token.
  replace_file(folder.record(), to_json(record, 1) + "\n", 0600);
}

void write_record(const DaemonHome& home, const v1::StoredRun& record) {
  write_record(RunFolder(home.runs() / record.run().id()), record);
}

void take_in(const DaemonHome& home, RunStore& store, v1::StoredRun record,
             const fs::path& folder) {
  const std::string id = record.run().id();
  if (const auto other = store.find_request(record.request_id()); other && other->run().id() != id)
    record.clear_request_id();
  write_record(RunFolder(folder), record);
  if (const RunFolder earlier(arriving_folder(home, id)); fs::exists(earlier.root()))
    finish_arrival(home, store, record_in(earlier));
  rename_durably(folder, arriving_folder(home, id));
  finish_arrival(home, store, record);
}

std::map<std::string, RunFolder> run_folders(const DaemonHome& home) {
  std::map<std::string, RunFolder> folders;
  for (const fs::path& path : fs::directory_iterator(home.runs())) {
    const std::string name = path.filename();
    if (name.starts_with(kArrivingPrefix)) {
      folders.insert_or_assign(name.substr(kArrivingPrefix.size()), RunFolder(path));
    } else if (holds_a_run(path)) {
      folders.try_emplace(name, path);
    }
  }
  return folders;
}

v1::StoredRun record_in(const RunFolder& folder) {
  const std::optional<v1::StoredRun> record = read_record(folder);
  return record ? *record : infer_record(folder);
}

void finish_arrivals(const DaemonHome& home, RunStore& store) {
  for (const fs::path& path : std::vector<fs::path>(fs::directory_iterator(home.runs()), {})) {
    if (!path.filename().native().starts_with(kArrivingPrefix)) continue;
    if (const auto record = read_record(RunFolder(path))) finish_arrival(home, store, *record);
  }
}

fs::path doomed_folder(const DaemonHome& home, const std::string& id) {
  return home.runs() / (std::string(kDoomedPrefix) + id);
}

std::vector<std::string> reconcile_with_folders(const DaemonHome& home, RunStore& store) {
  finish_arrivals(home, store);
  std::map<std::string, v1::StoredRun> known;
  for (v1::StoredRun& record : store.all()) known[record.run().id()] = std::move(record);
  std::vector<std::string> missing;
  for (const fs::directory_entry& entry : fs::directory_iterator(home.runs())) {
    const std::string name = entry.path().filename();
    try {
      if (name.starts_with(kDoomedPrefix)) {
        store.remove(name.substr(kDoomedPrefix.size()));
        fs::remove_all(entry);
      } else if (!known.contains(name)) {
        if (holds_a_run(entry)) missing.push_back(name);
      } else {
        add_named_link(home, known.at(name).run());
        take_the_newer(home, store, known.at(name));
      }
    } catch (const std::runtime_error& error) {
      spdlog::warn("run {}: {}", name, error.what());
    }
  }
  if (missing.empty()) return {};
  std::ranges::sort(missing);
  const std::string problem =
      fmt::format("{} lacks {} in {} ({}); with no daemon running, `muond --recover` rebuilds it",
                  home.database().string(), counted(std::ssize(missing), "run"),
                  home.runs().string(), first_few(missing, 3));
  if (known.empty()) throw Error(ErrorKind::kDamaged, problem);
  spdlog::warn("{}", problem);
  return {problem};
}

std::vector<std::string> rebuild_database(const DaemonHome& home) {
  std::vector<std::string> lines;
  const std::map<std::string, v1::StoredRun> salvaged = salvage(home.database());
  std::vector<v1::StoredRun> records;
  make_directories(home.runs());
  for (const fs::directory_entry& entry : fs::directory_iterator(home.runs())) {
    const std::string id = entry.path().filename();
    if (!salvaged.contains(id) && !holds_a_run(entry)) continue;
    const RunFolder folder(entry);
    std::optional<v1::StoredRun> record = read_record(folder);
    if (!record && salvaged.contains(id)) record = salvaged.at(id);
    if (!record) {
      record = infer_record(folder);
      lines.push_back(fmt::format("run {} had no record, and is now {}", id,
                                  v1::Run::State_Name(record->run().state())));
    }
    // A copy of a folder under another name is another run.
    if (const std::string original = record->run().id(); !original.empty() && original != id) {
      record->clear_request_id();
      if (is_live(record->run().state())) pause_in_copy(*record, home.runs() / original);
    }
    record->mutable_run()->set_id(id);
    records.push_back(std::move(*record));
  }
  std::ranges::sort(records, {}, [](const v1::StoredRun& record) {
    return std::pair(record.run().created_at().seconds(), record.queue_position());
  });

  const std::string database = home.database();
  for (const char* left_over : {".new", ".new-journal"}) fs::remove(database + left_over);
  {
    RunStore store(database + ".new");
    for (v1::StoredRun& record : records) {
      if (store.find_request(record.request_id())) record.clear_request_id();
      store.put(record);
      write_record(home, record);
    }
  }
  if (fs::exists(database)) {
    const std::string earlier = database + ".before-recovery-" + random_hex(3);
    if (fs::exists(database + "-journal")) fs::rename(database + "-journal", earlier + "-journal");
    fs::rename(database, earlier);
    lines.push_back("the earlier database is now " + earlier);
  }
  // A journal without its database would be played back into the new one.
  for (const char* left_over : {"-journal", ".new-journal"}) fs::remove(database + left_over);
  rename_durably(database + ".new", database);
  lines.push_back(fmt::format("{} now has {}", database, counted(std::ssize(records), "run")));
  return lines;
}

}  // namespace muond
