#include "server/runs/backup/staging.h"

#include <fmt/format.h>

#include <set>

#include "common/formats/checkpoint_folder.h"
#include "common/formats/experiment.h"
#include "common/formats/text_file.h"
#include "core/base/hash.h"
#include "core/base/wording.h"
#include "server/launch/caller.h"
#include "server/runs/store/model_files.h"
#include "server/runs/store/outside_states.h"
#include "server/runs/store/run_checkpoints.h"
#include "server/runs/store/run_records.h"
#include "server/runs/store/run_state.h"

namespace muond {
namespace {

std::string stamp_of(const fs::path& checkpoint) {
  Hasher digest;
  for (const fs::path& path : std::set<fs::path>(fs::directory_iterator(checkpoint), {})) {
    digest.add(path.filename().native()).add(fs::file_size(path));
    digest.add(fs::last_write_time(path).time_since_epoch().count());
  }
  return digest.add(checkpoint.filename().native()).hex();
}

// Checkpoints come before the journals, which therefore have every row that those rest on.
void link_folder(const RunFolder& from, const RunFolder& to) {
  borrow_checkpoints(from, to.checkpoints());
  // The first two are written otherwise, and the others are true only of this state folder.
  const std::set left_out{from.checkpoints(),  from.record(),  from.attempt(), from.writer_lock(),
                          from.batch_script(), from.backups(), from.copy(),    from.set_aside()};
  for (const fs::path& path : std::vector<fs::path>(fs::directory_iterator(from.root()), {})) {
    if (left_out.contains(path) || path.extension() == ".new") continue;
    try {
      copy_durably(path, to.root() / path.filename(), /*links=*/true);
    } catch (const std::runtime_error&) {
      if (fs::exists(path)) throw;
    }
  }
}

void keep_good_checkpoints(const RunFolder& folder, const v1::RunCopy& earlier, StagedRun& staged) {
  v1::RunCopy& copy = *staged.work.mutable_copy();
  std::vector<fs::path> all;
  if (fs::exists(folder.origin())) all.push_back(folder.origin());
  for (const std::int64_t step : checkpoint_steps(folder.checkpoints()))
    all.push_back(checkpoint_path(folder.checkpoints(), step));
  for (const fs::path& path : all) {
    Caller::tell("checking the checkpoints of run " + copy.id());
    const std::string stamp = stamp_of(path);
    try {
      const bool is_known = std::ranges::count(earlier.verified(), stamp) > 0;
      const v1::Manifest manifest = is_known ? read_manifest(path) : verify_checkpoint(path);
      copy.set_step(std::max(copy.step(), manifest.step()));
      copy.add_verified(stamp);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kDamaged) throw;
      fs::remove_all(path);
      staged.warnings.push_back(
          fmt::format("it lacks the damaged checkpoint {}", path.filename().string()));
    }
  }
}

void add_files(const DaemonHome& home, const v1::RunFiles& files, ContentNames& names,
               const v1::RunCopy& earlier, StagedRun& staged) {
  const std::set trusted(earlier.files().begin(), earlier.files().end());
  std::vector<std::string> missing;
  std::map<std::string, v1::BackupWork::File> by_name;
  for (const v1::RunFiles::File& file : files.files()) {
    const fs::path path = path_of(home, file);
    if (file.name().empty()) {
      missing.push_back(as_utf8(path.native()));
      continue;
    }
    staged.paths[file.name()] = as_utf8(path.native());
    by_name[file.name()].set_name(file.name());
    if (trusted.contains(file.name())) continue;
    if (const auto now = names.describe(path); now && now->name() == file.name())
      by_name[file.name()] = *now;
  }
  for (const auto& [name, file] : by_name) *staged.work.add_files() = file;
  staged.note_lacking(missing);
}

}  // namespace

void StagedRun::note_lacking(const std::vector<std::string>& files) {
  if (!files.empty())
    warnings.push_back(fmt::format("it lacks {}, which had changed or gone", first_few(files, 3)));
}

std::string version_of(const v1::StoredRun& record, bool has_data) {
  const v1::Run& run = record.run();
  return fmt::format("{} {} {} {}",
                     is_live(run.state())
                         ? fmt::format("live {}", record.queue_position())
                         : fmt::format("{} {}", ending_of(record), record.revision()),
                     record.saved_step(), run.fingerprint(), has_data);
}

void pause_at_newest_checkpoint(v1::StoredRun& record, const RunFolder& copy,
                                const std::string& original) {
  v1::Run& run = *record.mutable_run();
  run.set_step(run.forked_from().step());
  for (const v1::Checkpoint& saved : list_checkpoints(copy, run.job(), false)) {
    if (!saved.problem().empty()) continue;
    apply_checkpoint(record, saved);
    run.set_step(saved.step());
  }
  pause_in_copy(record, original);
}

StagedRun stage_run(const DaemonHome& home, v1::StoredRun record, const v1::RunCopy& earlier,
                    ContentNames* names, const RunFolder& to) {
  const v1::Run& run = record.run();
  const RunFolder from(home.runs() / run.id());
  StagedRun staged;
  staged.work.set_folder(to.root());
  v1::RunCopy& copy = *staged.work.mutable_copy();
  copy.set_id(run.id());
  copy.set_name(run.name());
  *copy.mutable_created_at() = run.created_at();
  copy.set_version(version_of(record, names != nullptr));

  if (names != nullptr) {
    add_files(home, list_run_files(home, run, *names), *names, earlier, staged);
    const v1::Inputs inputs = read_inputs(from.inputs());
    if (const auto& others = inputs.task_reads_elsewhere(); !others.empty()) {
      staged.warnings.push_back(
          fmt::format("it lacks {}, which the task also opens; a backup has what model.args names",
                      first_few(std::vector(others.begin(), others.end()), 3)));
    }
  }
  link_folder(from, to);
  // A copy without data still names what an earlier one had, so that a prune leaves that.
  std::set<std::string> named;
  const v1::RunFiles files = read_run_files(to);
  for (const v1::RunFiles::File& file : files.files()) named.insert(file.name());
  named.erase("");
  copy.mutable_files()->Assign(named.begin(), named.end());
  keep_good_checkpoints(to, earlier, staged);
  if (is_live(run.state())) pause_at_newest_checkpoint(record, to, home.root());
  write_record(to, record);
  return staged;
}

}  // namespace muond
