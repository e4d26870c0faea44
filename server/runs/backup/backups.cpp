#include "server/runs/backup/backups.h"

#include <fmt/ranges.h>
#include <google/protobuf/util/time_util.h>
#include <spdlog/spdlog.h>

#include <fstream>

#include "common/formats/text_file.h"
#include "common/formats/urls.h"
#include "server/launch/caller.h"
#include "server/runs/backup/staging.h"
#include "server/runs/store/outside_states.h"

namespace muond {

using namespace std::chrono_literals;

// What a backup has been seen to have.
class Backups::Copies : public std::map<std::string, v1::RunCopy> {
 public:
  // Without a `place`, the backup has gone.
  Copies(BackupPlace* place, fs::path runs_folder, std::string url)
      : place_(place), runs_folder_(std::move(runs_folder)), url_(std::move(url)) {}

  // Without `runs`, all.
  void look(const std::set<std::string>& runs) {
    if (place_ == nullptr) return;
    v1::BackupWork::List work;
    work.mutable_runs()->Assign(runs.begin(), runs.end());
    const v1::BackupResult found = place_->list(work);
    for (const v1::RunCopy& copy : found.copies()) insert_or_assign(copy.id(), copy);
  }

  // Those of `runs` that have been told of a copy which is not there.
  [[nodiscard]] std::set<std::string> find_lost(const std::vector<std::string>& runs) const {
    std::set<std::string> lost;
    for (const std::string& id : runs) {
      if (!contains(id) && backup_state(RunFolder(runs_folder_ / id), url_).has_copied_at())
        lost.insert(id);
    }
    return lost;
  }

  // The same, and it takes that word back.
  std::set<std::string> correct(const std::vector<std::string>& runs) {
    std::set<std::string> lost = find_lost(runs);
    for (const std::string& id : lost) {
      change_backup_state(RunFolder(runs_folder_ / id), url_, [](v1::BackupState& state) {
        state.clear_step();
        state.clear_copied_at();
      });
    }
    return lost;
  }

 private:
  BackupPlace* place_;
  fs::path runs_folder_;
  std::string url_;
};

// One look at a backup, and the copies that follow from it.
class Backups::Pass {
 public:
  Pass(Backups& backups, const std::string& url, bool has_data)
      : backups_(backups),
        url_(url),
        has_data_(has_data),
        turn_(backups, url),
        place_(backups.open(url, /*writes=*/true)),
        copies_(place_.get(), backups.home_.runs(), url) {
    response.set_folder(url);
  }

  Copies& copies() { return copies_; }

  void copy(const std::vector<std::string>& runs, bool skips_current) {
    // Each batch starts a helper, and keeps the checkpoints that retention would remove meanwhile.
    constexpr std::size_t kBatch = 32;
    for (std::size_t first = 0; first < runs.size(); first += kBatch) {
      const ScratchFolder scratch(backups_.home_);
      std::vector<StagedRun> batch;
      for (const std::string& id :
           std::span(runs).subspan(first, std::min(kBatch, runs.size() - first))) {
        try {
          if (auto staged = stage(id, skips_current, RunFolder(scratch / id)))
            batch.push_back(std::move(*staged));
        } catch (const std::runtime_error& error) {
          if (fs::exists(folder_of(id).root())) note_failure(id, error.what());
        }
      }
      if (!batch.empty()) put(batch);
    }
  }

  void prune(const std::vector<std::string>& present) {
    v1::BackupWork::Remove work;
    std::ifstream deleted(backups_.home_.deleted_runs());
    for (std::string id; std::getline(deleted, id);) {
      if (std::ranges::count(present, id) == 0 && copies_.erase(id) > 0) work.add_runs(id);
    }
    place_->remove(work);
    response.set_pruned_runs(work.runs_size());
  }

  void finish() {
    place_->finish();
    is_there_ = true;
    tell_runs();
  }

  v1::BackupResponse response;
  std::set<std::string> to_try_again;

 private:
  [[nodiscard]] RunFolder folder_of(const std::string& id) const {
    return RunFolder(backups_.home_.runs() / id);
  }

  std::optional<StagedRun> stage(const std::string& id, bool skips_current, const RunFolder& to) {
    const v1::StoredRun record = backups_.supervisor_.get(id);
    v1::RunCopy earlier = copies_.contains(id) ? copies_.at(id) : v1::RunCopy();
    const v1::BackupState told = backup_state(folder_of(id), url_);
    const bool is_trusted = skips_current && told.has_copied_at() && told.problem().empty();
    if (is_trusted && earlier.version() == version_of(record, has_data_)) return std::nullopt;
    if (is_trusted) {
      trusted_.insert(id);
    } else {
      earlier.clear_files();
    }
    StagedRun staged =
        stage_run(backups_.home_, record, earlier, has_data_ ? &backups_.names_ : nullptr, to);
    const v1::RunCopy& copy = staged.work.copy();
    if (!earlier.has_step() || (copy.has_step() && copy.step() >= earlier.step())) return staged;
    // Another machine has trained on, or the newest checkpoint here is damaged.
    note_failure(id, fmt::format("it has step {}, which no good checkpoint here reaches, so it "
                                 "stays as it is",
                                 earlier.step()));
    to_try_again.erase(id);
    return std::nullopt;
  }

  void put(std::vector<StagedRun>& batch) {
    v1::BackupWork::PutAll work;
    for (const StagedRun& staged : batch) *work.add_runs() = staged.work;
    const v1::BackupResult result = place_->put(work);
    response.set_copied_bytes(response.copied_bytes() + result.copied_bytes());
    for (StagedRun& staged : batch) {
      const v1::RunCopy& copy = staged.work.copy();
      if (const auto failure = result.failures().find(copy.id());
          failure != result.failures().end()) {
        note_failure(copy.id(), failure->second);
        continue;
      }
      std::vector<std::string> lacking;
      for (const std::string& name : result.lacking()) {
        if (const auto path = staged.paths.extract(name)) lacking.push_back(path.mapped());
      }
      // The files were not looked for, and the next try does so.
      if (!lacking.empty() && trusted_.contains(copy.id())) to_try_again.insert(copy.id());
      staged.note_lacking(lacking);
      response.set_runs(response.runs() + 1);
      for (const std::string& warning : staged.warnings)
        response.add_warnings(fmt::format("the copy of run {}: {}", copy.id(), warning));
      v1::BackupState& state = untold_[copy.id()];
      state.set_url(url_);
      if (copy.has_step()) state.set_step(copy.step());
      *state.mutable_copied_at() = google::protobuf::util::TimeUtil::GetCurrentTime();
      state.set_problem(fmt::format("{}", fmt::join(staged.warnings, "; ")));
    }
    if (is_there_) tell_runs();
  }

  void tell_runs() {
    for (const auto& [id, now] : std::exchange(untold_, {}))
      change_backup_state(folder_of(id), url_, [&](v1::BackupState& state) { state = now; });
  }

  // What the backup has may be less than the run was last told.
  void note_failure(const std::string& id, const std::string& problem) {
    response.add_failures(as_utf8(fmt::format("run {} was not copied: {}", id, problem)));
    to_try_again.insert(id);
    change_backup_state(folder_of(id), url_, [&](v1::BackupState& state) {
      state.set_problem(as_utf8(problem));
      state.clear_step();
      if (!copies_.contains(id)) return state.clear_copied_at();
      if (copies_.at(id).has_step()) state.set_step(copies_.at(id).step());
    });
  }

  Backups& backups_;
  std::string url_;
  bool has_data_;
  Turn turn_;
  std::unique_ptr<BackupPlace> place_;
  Copies copies_;
  std::set<std::string> trusted_;
  // No run is told that it is safe in a new folder before that has appeared.
  bool is_there_ = is_url(url_);
  std::map<std::string, v1::BackupState> untold_;
};

Backups::Turn::Turn(Backups& backups, std::string url) : backups_(backups), url_(std::move(url)) {
  const auto take = [&] {
    const std::scoped_lock lock(backups_.mutex_);
    return backups_.in_use_.insert(url_).second;
  };
  for (; !take(); Caller::sleep(20ms)) Caller::tell("waiting for other work on " + url_);
}

Backups::Turn::~Turn() {
  const std::scoped_lock lock(backups_.mutex_);
  backups_.in_use_.erase(url_);
}

bool Backups::follows(const v1::StoredRun& record) const {
  return config_.has_to() && !record.is_paused_copy() &&
         (!serves_a_backup_ || record.home() == home_.root());
}

std::string Backups::url_of(const std::string& given) const {
  if (given.empty() && !config_.has_to())
    fail(ErrorKind::kInvalid, "name a folder or a URL, since the daemon's config has no backup.to");
  std::string url = without_file_scheme(given.empty() ? config_.to() : given);
  if (!is_url(url)) {
    if (!url.starts_with('/')) fail(ErrorKind::kInvalid, "a backup's folder is an absolute path");
    return DaemonHome(url).root();
  }
  if (const auto problem = url_problem(url)) fail(ErrorKind::kInvalid, "the backup {}", *problem);
  return url.erase(url.find_last_not_of('/') + 1);
}

std::unique_ptr<BackupPlace> Backups::open(const std::string& url, bool writes) const {
  // A folder may be a download of a store's backup.
  const bool is_store = is_url(url) || (!writes && fs::exists(fs::path(url) / "store.json"));
  return is_store ? open_store(helper_, url) : open_folder(home_, url, writes);
}

v1::BackupResponse Backups::back_up(const v1::BackupRequest& request) {
  const std::string url = url_of(request.folder());
  const bool leaves_data_out = config_.has_to() && url == url_of("") && !config_.data();
  Pass pass(*this, url, !request.without_data() && !leaves_data_out);
  std::vector<std::string> runs;
  for (const v1::StoredRun& record : supervisor_.all()) runs.push_back(record.run().id());
  *pass.response.mutable_warnings() = supervisor_.list({}).warnings();
  pass.copies().look({});
  pass.copies().correct(runs);
  pass.copy(runs, /*skips_current=*/false);
  if (request.prune()) pass.prune(runs);
  pass.finish();
  return pass.response;
}

// A folder lists its runs in the order in which they came. The records are read only when there is
// a new run, and so not at each checkpoint.
std::vector<std::string> Backups::in_order_of_arrival(const std::set<std::string>& runs) {
  const auto pick = [&] {
    std::vector<std::string> found;
    std::ranges::copy_if(followed_, std::back_inserter(found),
                         [&](const std::string& id) { return runs.contains(id); });
    return found;
  };
  if (pick().size() < runs.size()) {
    followed_.clear();
    for (const v1::StoredRun& record : supervisor_.all()) {
      if (follows(record)) followed_.push_back(record.run().id());
    }
  }
  return pick();
}

std::set<std::string> Backups::catch_up(const std::set<std::string>& runs) {
  const std::string url = url_of("");
  std::vector<std::string> in_order;
  try {
    in_order = in_order_of_arrival(runs);
    if (in_order.empty()) return {};
    Pass pass(*this, url, config_.data());
    std::set<std::string> wanted = check(pass.copies(), in_order);
    wanted.insert(runs.begin(), runs.end());
    in_order = in_order_of_arrival(wanted);
    pass.copy(in_order, /*skips_current=*/true);
    pass.finish();
    for (const std::string& failure : pass.response.failures()) spdlog::warn("{}", failure);
    return pass.to_try_again;
  } catch (const std::runtime_error& error) {
    spdlog::warn("the backup in {} is behind: {}", url, error.what());
    for (const std::string& id : in_order) {
      change_backup_state(RunFolder(home_.runs() / id), url, [&](v1::BackupState& state) {
        state.set_problem(as_utf8(error.what()));
      });
    }
    std::set<std::string> again = runs;
    again.insert(in_order.begin(), in_order.end());
    return again;
  }
}

// Reading every run's index each time would cost too much. One that counts as safe stands for the
// others, and shows a backup that has been emptied.
std::set<std::string> Backups::check(Copies& copies, std::vector<std::string> runs) {
  const std::string url = url_of("");
  for (std::size_t tried = 0; tried < followed_.size(); ++tried) {
    const std::string& id = followed_[probes_++ % followed_.size()];
    if (!backup_state(RunFolder(home_.runs() / id), url).has_copied_at()) continue;
    runs.push_back(id);
    break;
  }
  if (runs.empty()) return {};
  copies.look({runs.begin(), runs.end()});
  if (copies.find_lost(runs).empty()) return {};
  copies.look({});
  return copies.correct(followed_);
}

std::set<std::string> Backups::find_lost() try {
  const std::string url = url_of("");
  const Turn turn(*this, url);
  std::unique_ptr<BackupPlace> place;
  try {
    place = open(url, /*writes=*/false);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kNotFound) throw;
  }
  Copies copies(place.get(), home_.runs(), url);
  return check(copies, {});
} catch (const std::runtime_error& error) {
  spdlog::warn("the backup could not be checked: {}", error.what());
  return {};
}

}  // namespace muond
