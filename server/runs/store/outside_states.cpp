#include "server/runs/store/outside_states.h"

#include <spdlog/spdlog.h>

#include <mutex>

#include "common/formats/json.h"
#include "common/formats/text_file.h"
#include "core/base/error.h"
#include "muond/v1/backup.pb.h"
#include "server/runs/store/run_state.h"

namespace muond {
namespace {

template <typename Message>
Message read_or_empty(const fs::path& path) {
  try {
    return read_json_file<Message>(path);
  } catch (const Error&) {
    return {};
  }
}

void write_if_possible(const fs::path& path, const google::protobuf::Message& message) {
  try {
    replace_file(path, to_json(message, 1) + "\n");
  } catch (const Error& error) {
    // The run may just have been deleted.
    if (error.kind() != ErrorKind::kAbsent) spdlog::warn("{}", error.what());
  }
}

}  // namespace

void change_backup_state(const RunFolder& folder, const std::string& url,
                         const std::function<void(v1::BackupState&)>& change) {
  constexpr int kMostBackups = 4;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  auto states = read_or_empty<v1::BackupStates>(folder.backups());
  auto& all = *states.mutable_backups();
  const auto found = std::ranges::find(all, url, &v1::BackupState::url);
  const v1::BackupState before = found == all.end() ? v1::BackupState() : *found;
  v1::BackupState state = before;
  state.set_url(url);
  change(state);
  if (state.SerializeAsString() == before.SerializeAsString()) return;
  if (found != all.end()) all.erase(found);
  if (all.size() == kMostBackups) all.erase(all.begin());
  *all.Add() = state;
  write_if_possible(folder.backups(), states);
}

v1::BackupState backup_state(const RunFolder& folder, const std::string& url) {
  const auto states = read_or_empty<v1::BackupStates>(folder.backups());
  const auto found = std::ranges::find(states.backups(), url, &v1::BackupState::url);
  return found == states.backups().end() ? v1::BackupState() : *found;
}

v1::TrackerState tracker_state(const RunFolder& folder, const std::string& name) {
  auto state = read_or_empty<v1::TrackerState>(folder.tracker(name));
  state.set_name(name);
  return state;
}

void set_tracker_problem(const RunFolder& folder, const std::string& name,
                         const std::string& problem) {
  v1::TrackerState state = tracker_state(folder, name);
  if (state.problem() == problem) return;
  state.set_problem(as_utf8(problem));
  write_if_possible(folder.tracker(name), state);
}

std::string ending_of(const v1::StoredRun& record) {
  const v1::Run::State state = record.run().state();
  return is_live(state) ? "" : fmt::format("{} {}", record.attempts(), v1::Run::State_Name(state));
}

void add_outside_states(const v1::StoredRun& record, v1::Run& run) {
  const RunFolder folder(run.run_dir());
  *run.mutable_backups() = read_or_empty<v1::BackupStates>(folder.backups()).backups();
  for (const v1::BackupState& backup : run.backups()) {
    if (!backup.problem().empty())
      run.add_warnings(fmt::format("the backup in {}: {}", backup.url(), backup.problem()));
  }
  for (const std::string& name : record.run().job().report_to()) {
    if (std::ranges::count(run.trackers(), name, &v1::TrackerState::name) > 0) continue;
    v1::TrackerState& state = *run.add_trackers() = tracker_state(folder, name);
    if (state.ending() != ending_of(record)) state.clear_ending();
    if (!state.problem().empty())
      run.add_warnings(fmt::format("{} is behind: {}", name, state.problem()));
  }
}

}  // namespace muond
