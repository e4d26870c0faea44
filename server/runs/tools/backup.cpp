#include "server/runs/tools/backup.h"

#include <set>

#include "common/formats/checkpoint_folder.h"
#include "common/formats/text_file.h"
#include "common/process/secrets.h"
#include "core/base/fail.h"
#include "server/launch/caller.h"
#include "server/launch/scratch_folder.h"
#include "server/runs/store/model_files.h"
#include "server/runs/store/run_checkpoints.h"
#include "server/runs/store/run_records.h"
#include "server/runs/store/run_state.h"
#include "server/runs/tools/export_target.h"

namespace muond {
namespace {

class Copier {
 public:
  Copier(const DaemonHome& home, const DaemonHome& copy) : home_(home), copy_(copy) {}

  // Checkpoints come before the journals, which therefore have every row that those rest on.
  void copy_run(v1::StoredRun record, v1::BackupResponse& response) const {
    const RunFolder from(home_.runs() / record.run().id());
    const RunFolder to(copy_.runs() / record.run().id());
    make_directories(to.root());
    const ScratchFolder scratch(home_);
    borrow_checkpoints(from, scratch / "checkpoints");
    copy_durably(scratch / "checkpoints", to.checkpoints());
    // The first two are written otherwise, and the others are of a launch in this state folder.
    const std::set left_out{from.checkpoints(), from.record(), from.attempt(), from.writer_lock(),
                            from.batch_script()};
    // No resume needs these.
    const std::set expendable{from.series(),      from.scalar_series(), from.profiles(),
                              from.tensorboard(), from.log(),           from.set_aside()};
    for (const fs::path& path : std::vector<fs::path>(fs::directory_iterator(from.root()), {})) {
      if (left_out.contains(path) || path.extension() == ".new") continue;
      try {
        copy_durably(path, to.root() / path.filename());
      } catch (const std::runtime_error& error) {
        if (!fs::exists(fs::symlink_status(path))) continue;
        if (!expendable.contains(path)) throw;
        response.add_warnings(as_utf8(fmt::format("left out {}: {}", path.string(), error.what())));
      }
    }
    if (is_live(record.run().state())) {
      v1::Run& run = *record.mutable_run();
      run.set_step(run.forked_from().step());
      for (const v1::Checkpoint& saved : list_checkpoints(to, record.run().job(), false)) {
        if (!saved.problem().empty()) continue;
        apply_checkpoint(record, saved);
        run.set_step(saved.step());
      }
      pause_in_copy(record, home_.root());
    }
    write_record(copy_, record);
  }

 private:
  const DaemonHome& home_;
  const DaemonHome& copy_;
};

}  // namespace

v1::BackupResponse back_up(const DaemonHome& home, const Supervisor& supervisor,
                           const fs::path& target) {
  if (!target.is_absolute()) fail(ErrorKind::kInvalid, "a backup's folder is an absolute path");
  const fs::path place = DaemonHome(target).root();
  refuse_inside_home(home, place);
  if (fs::exists(place) && !(fs::is_directory(place) && fs::is_empty(place)))
    fail(ErrorKind::kRefused, "{} is in use; give a new or an empty folder", place.string());

  const DaemonHome copy(place.string() + ".partial-" + random_hex(3));
  try {
    copy.create();
    make_directories(copy.runs());
    const Copier copier(home, copy);
    if (fs::exists(home.config())) copy_durably(home.config(), copy.config());
    const std::vector<v1::StoredRun> records = supervisor.all();
    v1::BackupResponse response;
    response.set_folder(target);
    response.set_runs(static_cast<int>(records.size()));
    *response.mutable_warnings() = supervisor.list({}).warnings();
    for (int count = 0; const v1::StoredRun& record : records) {
      Caller::tell(fmt::format("copying the runs: {} of {}", ++count, records.size()));
      copier.copy_run(record, response);
    }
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
