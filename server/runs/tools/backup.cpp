#include "server/runs/tools/backup.h"

#include "common/formats/checkpoint_folder.h"
#include "common/formats/text_file.h"
#include "common/process/secrets.h"
#include "core/base/fail.h"
#include "server/launch/scratch_folder.h"
#include "server/runs/store/run_checkpoints.h"
#include "server/runs/store/run_records.h"
#include "server/runs/store/run_state.h"

namespace muond {
namespace {

void refuse_inside_home(const DaemonHome& home, const fs::path& folder) {
  std::error_code unknown;
  const fs::path place = fs::weakly_canonical(folder, unknown);
  if (std::ranges::mismatch(home.root(), place).in1 != home.root().end()) return;
  fail(ErrorKind::kRefused, "{} is inside the daemon's state folder; choose another",
       folder.string());
}

class Copier {
 public:
  Copier(const DaemonHome& home, const DaemonHome& copy, const std::function<void()>& go_on)
      : home_(home), copy_(copy), go_on_(go_on) {}

  // Checkpoints come before the journals, which therefore have every row that those rest on.
  void copy_run(v1::StoredRun record, v1::BackupResponse& response) const {
    const RunFolder from(home_.runs() / record.run().id());
    const RunFolder to(copy_.runs() / record.run().id());
    make_directories(to.root());
    const ScratchFolder scratch(home_);
    borrow_checkpoints(from, scratch / "checkpoints");
    copy_tree(scratch / "checkpoints", to.checkpoints());
    for (const fs::path& path : {from.origin(), from.code(), from.job(), from.plan(), from.inputs(),
                                 from.metrics(), from.parameter_stats(), from.outcome()}) {
      if (fs::exists(path)) copy_tree(path, to.root() / path.filename());
    }
    for (const fs::path& path : {from.series(), from.scalar_series(), from.profiles(),
                                 from.tensorboard(), from.log(), from.set_aside()}) {
      try {
        if (fs::exists(path)) copy_tree(path, to.root() / path.filename());
      } catch (const std::runtime_error& error) {
        response.add_warnings(as_utf8(fmt::format("left out {}: {}", path.string(), error.what())));
      }
    }
    if (is_live(record.run().state())) {
      v1::Run& run = *record.mutable_run();
      run.set_step(run.forked_from().step());
      for (const v1::Checkpoint& saved : list_checkpoints(to, false)) {
        if (!saved.problem().empty()) continue;
        apply_checkpoint(record, saved);
        run.set_step(saved.step());
      }
      pause_in_copy(record, home_.root());
    }
    write_record(copy_, record);
  }

  void copy_tree(const fs::path& from, const fs::path& to) const {
    go_on_();
    if (!fs::is_directory(from)) return copy_file_durably(from, to);
    make_directories(to);
    for (const fs::directory_entry& entry : fs::directory_iterator(from))
      copy_tree(entry, to / entry.path().filename());
    sync_directory(to);
  }

 private:
  const DaemonHome& home_;
  const DaemonHome& copy_;
  const std::function<void()>& go_on_;
};

}  // namespace

v1::BackupResponse back_up(const DaemonHome& home, const Supervisor& supervisor,
                           const fs::path& target, const std::function<void()>& go_on) {
  if (!target.is_absolute()) fail(ErrorKind::kInvalid, "a backup's folder is an absolute path");
  const fs::path place = DaemonHome(target).root();
  refuse_inside_home(home, place);
  if (fs::exists(place) && !(fs::is_directory(place) && fs::is_empty(place)))
    fail(ErrorKind::kRefused, "{} is in use; give a new or an empty folder", place.string());

  const DaemonHome copy(place.string() + ".partial-" + random_hex(3));
  try {
    copy.create();
    make_directories(copy.runs());
    const Copier copier(home, copy, go_on);
    if (fs::exists(home.config())) copier.copy_tree(home.config(), copy.config());
    const std::vector<v1::StoredRun> records = supervisor.all();
    v1::BackupResponse response;
    response.set_folder(target);
    response.set_runs(static_cast<int>(records.size()));
    *response.mutable_warnings() = supervisor.list({}).warnings();
    for (const v1::StoredRun& record : records) copier.copy_run(record, response);
    sync_directory(copy.runs());
    rebuild_database(copy);
    rename_durably(copy.root(), place);
    return response;
  } catch (const std::exception&) {
    std::error_code ignored;
    fs::remove_all(copy.root(), ignored);
    throw;
  }
}

}  // namespace muond
