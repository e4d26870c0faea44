#include "server/runs/backup/restore.h"

#include <google/protobuf/util/time_util.h>
#include <unistd.h>

#include <ranges>

#include "common/formats/json.h"
#include "common/formats/text_file.h"
#include "core/base/wording.h"
#include "server/runs/backup/restored_files.h"
#include "server/runs/backup/staging.h"
#include "server/runs/store/outside_states.h"
#include "server/runs/store/run_checkpoints.h"
#include "server/runs/store/run_records.h"
#include "server/runs/store/run_state.h"

namespace muond {
namespace {

// The oldest first.
std::vector<v1::RunCopy> chosen_copies(const v1::BackupResult& found,
                                       const v1::RestoreRequest& request, const std::string& url) {
  if (found.copies().empty() && found.failures().empty())
    fail(ErrorKind::kNotFound, "there is no run in {}", url);
  std::set<std::string> wanted;
  for (const std::string& given : request.runs()) {
    std::vector<std::string> ids;
    for (const v1::RunCopy& copy : found.copies()) {
      if (!given.empty() && (copy.id().starts_with(given) || copy.name() == given))
        ids.push_back(copy.id());
    }
    if (ids.empty()) fail(ErrorKind::kNotFound, "there is no run {:.100} in {}", given, url);
    if (ids.size() > 1) {
      fail(ErrorKind::kInvalid, "several runs in {} go by {:.100}, such as {}; give an id", url,
           given, first_few(ids, 4));
    }
    wanted.insert(ids.front());
  }
  std::vector<v1::RunCopy> copies;
  std::ranges::copy_if(found.copies(), std::back_inserter(copies), [&](const v1::RunCopy& copy) {
    return wanted.empty() || wanted.contains(copy.id());
  });
  std::ranges::sort(copies, {}, [](const v1::RunCopy& copy) {
    return std::pair(copy.created_at().seconds(), copy.created_at().nanos());
  });
  return copies;
}

void replace_missing_interpreters(v1::StoredRun& record, const std::string& python) {
  const auto is_missing = [&](const std::string& path) {
    return !path.empty() && !python.empty() && ::access(path.c_str(), X_OK) != 0;
  };
  for (v1::Job* job : {record.mutable_run()->mutable_job(), record.mutable_written_job()}) {
    if (is_missing(job->model().python())) job->mutable_model()->set_python(python);
    if (is_missing(job->data().python())) job->mutable_data()->set_python(python);
  }
}

// The record of a fetched run, as this daemon is to have it.
v1::StoredRun settled_here(const RunFolder& folder, const v1::RestoreRequest& request,
                           const std::string& url, v1::RestoreResponse& response) {
  v1::StoredRun record = record_in(folder);
  v1::Run& run = *record.mutable_run();
  run.set_id(folder.root().filename());
  for (const fs::path& path : {folder.copy(), folder.backups(), folder.attempt()}) fs::remove(path);
  for (const v1::Checkpoint& saved : list_checkpoints(folder, run.job(), /*read_shards=*/true)) {
    if (saved.problem().empty()) continue;
    response.add_warnings(
        fmt::format("run {}: its checkpoint of step {} is damaged", run.id(), saved.step()));
  }
  if (is_live(run.state())) pause_at_newest_checkpoint(record, folder, url);
  replace_missing_interpreters(record, request.python());
  return record;
}

}  // namespace

v1::RestoreResponse restore(const v1::RestoreRequest& request, const DaemonHome& home,
                            Backups& backups, Supervisor& supervisor) {
  const std::string url = backups.url_of(request.url());
  const fs::path fetched = home.restored() / ".partial";
  const Backups::Turn alone(backups, fetched);
  const Backups::Turn turn(backups, url);
  const std::unique_ptr<BackupPlace> place = backups.open(url, /*writes=*/false);

  v1::RestoreResponse response;
  const auto note_failure = [&](const std::string& id, const std::string& problem) {
    response.add_failures(as_utf8(fmt::format("run {} was not restored: {}", id, problem)));
  };
  const v1::BackupResult found = place->list({});
  for (const auto& [id, problem] : found.failures()) {
    if (request.runs().empty() && !fs::exists(home.runs() / id)) note_failure(id, problem);
  }
  std::vector<v1::RunCopy> copies;
  v1::BackupWork::Get work;
  work.set_folder(fetched);
  std::set<std::string> names;
  for (const v1::RunCopy& copy : chosen_copies(found, request, url)) {
    if (fs::exists(home.runs() / copy.id())) {
      response.add_present(copy.id());
      if (supervisor.get(copy.id()).is_paused_copy()) response.add_were_live(copy.id());
      continue;
    }
    copies.push_back(copy);
    work.add_runs(copy.id());
    if (!request.without_data()) names.insert(copy.files().begin(), copy.files().end());
  }
  if (copies.empty()) return response;
  work.mutable_files()->Assign(names.begin(), names.end());
  for (const char* name : {"runs", "files"}) make_directories(fetched / name);
  const v1::BackupResult got = place->get(work);

  // The newest first, since its version of a task's file is the one to put back.
  std::vector<v1::StoredRun> records;
  RestoredFiles files(home, fetched / "files");
  for (const v1::RunCopy& copy : std::views::reverse(copies)) {
    const RunFolder folder(fetched / "runs" / copy.id());
    try {
      if (const auto failure = got.failures().find(copy.id()); failure != got.failures().end())
        throw Error(ErrorKind::kRefused, failure->second);
      v1::StoredRun record = settled_here(folder, request, url, response);
      if (!request.without_data()) files.bring_back(record, folder, response);
      if (record.run().has_job()) replace_file(folder.job(), to_json(record.run().job(), 2) + "\n");
      change_backup_state(folder, url, [&](v1::BackupState& state) {
        if (copy.has_step()) state.set_step(copy.step());
        *state.mutable_copied_at() = google::protobuf::util::TimeUtil::GetCurrentTime();
      });
      records.push_back(std::move(record));
    } catch (const std::runtime_error& error) {
      note_failure(copy.id(), error.what());
    }
  }
  for (const v1::StoredRun& record : std::views::reverse(records)) {
    v1::Run& run = *response.add_runs() =
        supervisor.adopt(record, fetched / "runs" / record.run().id());
    run.clear_job();
    if (record.is_paused_copy()) response.add_were_live(run.id());
  }
  if (response.failures().empty()) fs::remove_all(fetched);
  return response;
}

}  // namespace muond
