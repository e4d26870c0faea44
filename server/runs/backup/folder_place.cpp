#include <fcntl.h>

#include <set>

#include "common/formats/json.h"
#include "common/formats/text_file.h"
#include "server/launch/caller.h"
#include "server/runs/backup/place.h"
#include "server/runs/backup/run_files.h"
#include "server/runs/store/model_files.h"
#include "server/runs/store/run_records.h"
#include "server/runs/tools/export_target.h"

namespace muond {
namespace {

void check_format(const DaemonHome& backup) {
  const int format = read_json_file<v1::BackupMark>(backup.backup_mark()).format_version();
  if (format <= kBackupFormatVersion) return;
  fail(ErrorKind::kRefused,
       "{} has backup format {}, newer than the format {} that this muond knows; upgrade muond to "
       "open it",
       backup.root().string(), format, kBackupFormatVersion);
}

// Copies a file or a folder with its times. A file that `earlier` has with the same size and time
// is shared with that. Returns the bytes that it wrote.
std::int64_t copy_news(const fs::path& from, const fs::path& earlier, const fs::path& to) {
  std::int64_t bytes = 0;
  if (fs::is_directory(from)) {
    // Its parents are not made: a backup that has just been removed would come back without its
    // mark, and be refused from then on.
    fs::create_directory(to);
    for (const fs::path& entry : fs::directory_iterator(from))
      bytes += copy_news(entry, earlier / entry.filename(), to / entry.filename());
    sync_directory(to);
    return bytes;
  }
  const fs::file_time_type time = fs::last_write_time(from);
  const bool is_known = fs::is_regular_file(earlier) && fs::last_write_time(earlier) == time &&
                        fs::file_size(earlier) == fs::file_size(from);
  copy_durably(is_known ? earlier : from, to, /*links=*/is_known);
  fs::last_write_time(to, time);
  return is_known ? 0 : static_cast<std::int64_t>(fs::file_size(to));
}

// Any state folder can be read as a backup, also one that no backup made.
v1::RunCopy copy_in(const std::string& id, const RunFolder& folder) {
  v1::RunCopy copy;
  if (fs::exists(folder.copy())) copy = read_json_file<v1::RunCopy>(folder.copy());
  const v1::StoredRun record = record_in(folder);
  copy.set_id(id);
  copy.set_name(record.run().name());
  *copy.mutable_created_at() = record.run().created_at();
  // Someone may have trained on in this folder.
  if (record.home() == folder.root().parent_path().parent_path())
    copy.set_step(record.saved_step());
  return copy;
}

class FolderPlace final : public BackupPlace {
 public:
  FolderPlace(const DaemonHome& home, const fs::path& folder, bool writes)
      : home_(home), place_(DaemonHome(folder).root()), copy_(place_) {
    const bool is_backup = fs::exists(copy_.backup_mark());
    if (is_backup) check_format(copy_);
    if (!writes) {
      if (fs::exists(copy_.runs())) return;
      fail(ErrorKind::kNotFound, "there is no backup or state folder at {}", place_.string());
    }
    refuse_inside_home(home, place_);
    if (!is_backup) {
      if (has_only_copies_begun()) fs::remove_all(copy_.scratch());
      if (fs::exists(place_) && !(fs::is_directory(place_) && fs::is_empty(place_))) {
        fail(ErrorKind::kRefused,
             "{} is not empty, and is no backup; empty it, or give a new folder", place_.string());
      }
      // What an earlier try left there is used.
      copy_ = DaemonHome(place_.string() + ".partial");
      if (fs::exists(copy_.root()) && !fs::exists(copy_.lock()) && !fs::is_empty(copy_.root()))
        fail(ErrorKind::kRefused, "{} is in the way; move it", copy_.root().string());
    }
    open_for_writing();
  }

  v1::BackupResult list(const v1::BackupWork::List& work) override {
    const std::set wanted(work.runs().begin(), work.runs().end());
    v1::BackupResult result;
    for (const auto& [id, folder] : run_folders(copy_)) {
      if (!wanted.empty() && !wanted.contains(id)) continue;
      noting_failure(id, result, [&] { *result.add_copies() = copy_in(id, folder); });
    }
    return result;
  }

  v1::BackupResult put(const v1::BackupWork::PutAll& work) override {
    v1::BackupResult result;
    for (const v1::BackupWork::Put& run : work.runs())
      noting_failure(run.copy().id(), result, [&] { put_run(run, result); });
    return result;
  }

  v1::BackupResult get(const v1::BackupWork::Get& work) override {
    const fs::path target = work.folder();
    const std::map<std::string, RunFolder> folders = run_folders(copy_);
    v1::BackupResult result;
    make_directories(target / "runs");
    for (const std::string& id : work.runs()) {
      Caller::tell("copying run " + id);
      noting_failure(id, result, [&] {
        fs::remove_all(target / "runs" / id);
        copy_news(folders.at(id).root(), target / "none", target / "runs" / id);
      });
    }
    for (const std::string& name : work.files()) {
      const fs::path to = target / "files" / name;
      if (fs::exists(to)) continue;
      if (!fs::exists(file(name))) {
        result.add_lacking(name);
        continue;
      }
      Caller::tell("copying the runs' data");
      copy_durably(file(name), to.string() + ".new");
      rename_durably(to.string() + ".new", to);
    }
    return result;
  }

  void remove(const v1::BackupWork::Remove& work) override {
    for (const std::string& id : work.runs()) {
      store_->remove(id);
      if (fs::exists(copy_.runs() / id)) rename_durably(copy_.runs() / id, copy_.scratch() / id);
      fs::remove_all(copy_.scratch() / id);
    }
    std::set<std::string> read;
    for (const auto& [id, folder] : run_folders(copy_)) {
      const v1::RunCopy copy = copy_in(id, folder);
      read.insert(copy.files().begin(), copy.files().end());
    }
    for (const fs::path& path : std::vector<fs::path>(fs::directory_iterator(file("")), {})) {
      if (!read.contains(path.filename())) fs::remove(path);
    }
  }

  void finish() override {
    store_.reset();
    if (copy_.root() != place_) rename_durably(copy_.root(), place_);
  }

 private:
  [[nodiscard]] fs::path file(const std::string& name) const {
    return copy_.root() / "files" / name;
  }

  // This is what `rm -r` leaves of a backup if it comes in the middle of a copy.
  [[nodiscard]] bool has_only_copies_begun() const {
    if (!fs::is_directory(copy_.scratch())) return false;
    const auto is_a_run = [&](const fs::path& path) {
      return fs::exists(home_.runs() / path.filename());
    };
    return std::ranges::distance(fs::directory_iterator(place_)) == 1 &&
           std::ranges::all_of(fs::directory_iterator(copy_.scratch()), is_a_run);
  }

  static void noting_failure(const std::string& id, v1::BackupResult& result,
                             const std::function<void()>& work) {
    try {
      work();
    } catch (const std::runtime_error& error) {
      (*result.mutable_failures())[id] = as_utf8(error.what());
    }
  }

  void open_for_writing() {
    copy_.create();
    if (!lock_.emplace(copy_.lock(), O_RDWR | O_CREAT, 0600).try_lock()) {
      fail(ErrorKind::kRefused,
           "{0} is in use by a daemon; `MUOND_HOME={0} muonctl shutdown` stops one that serves it",
           copy_.root().string());
    }
    fs::remove_all(copy_.scratch());
    for (const fs::path& folder : {copy_.scratch(), copy_.runs(), file("")})
      make_directories(folder);
    v1::BackupMark mark;
    mark.set_format_version(kBackupFormatVersion);
    if (!fs::exists(copy_.backup_mark())) replace_file(copy_.backup_mark(), to_json(mark) + "\n");
    if (fs::exists(home_.config())) replace_file(copy_.config(), read_file(home_.config()));
    store_ = std::make_unique<RunStore>(copy_.database());
    finish_arrivals(copy_, *store_);
  }

  void put_run(const v1::BackupWork::Put& run, v1::BackupResult& result) {
    const std::string& id = run.copy().id();
    const fs::path next = copy_.scratch() / id;
    fs::remove_all(next);
    std::int64_t bytes = 0;
    for (const v1::BackupWork::File& read : run.files()) {
      if (fs::exists(file(read.name()))) continue;
      if (!read.path().empty()) {
        Caller::tell(as_utf8("copying " + read.path()));
        copy_durably(read.path(), next);
      }
      if (read.path().empty() || changed_ns(read.path()) != read.changed_ns()) {
        result.add_lacking(read.name());
        fs::remove(next);
        continue;
      }
      bytes += static_cast<std::int64_t>(fs::file_size(next));
      rename_durably(next, file(read.name()));
    }
    Caller::tell("copying run " + id);
    bytes += copy_news(run.folder(), copy_.runs() / id, next);
    replace_file(RunFolder(next).copy(), to_json(run.copy()) + "\n");
    take_in(copy_, *store_, record_in(RunFolder(next)), next);
    result.set_copied_bytes(result.copied_bytes() + bytes);
  }

  const DaemonHome& home_;
  fs::path place_;
  // The same folder, or until `finish` the one in which a new backup is made.
  DaemonHome copy_;
  // Only for writing.
  std::optional<File> lock_;
  std::unique_ptr<RunStore> store_;
};

}  // namespace

std::unique_ptr<BackupPlace> open_folder(const DaemonHome& home, const fs::path& folder,
                                         bool writes) {
  return std::make_unique<FolderPlace>(home, folder, writes);
}

}  // namespace muond
