#include "server/runs/backup/restored_files.h"

#include <regex>

#include "common/formats/text_file.h"
#include "core/base/hash.h"
#include "core/base/wording.h"
#include "server/job/job_paths.h"
#include "server/job/written_job.h"
#include "server/launch/scratch_folder.h"
#include "server/runs/store/model_files.h"

namespace muond {
namespace {

// The path below the root, as it was before any earlier restore. A `..` cannot lead out of it.
fs::path first_path(const std::string& path) {
  static const std::regex restored(".*/restored/[0-9a-f]{16}/");
  std::smatch found;
  const bool was_restored = std::regex_search(path, found, restored);
  return fs::path("/" + (was_restored ? found.suffix().str() : path))
      .lexically_normal()
      .relative_path();
}

// The file appears whole, and only where there is none.
bool add_file(const fs::path& from, const fs::path& to, bool links) {
  if (fs::exists(fs::symlink_status(to))) return false;
  make_directories(to.parent_path());
  const fs::path partial = to.parent_path() / ".muond-partial";
  copy_durably(from, partial, links);
  rename_durably(partial, to);
  return true;
}

// A fork takes its code from the entry's folder.
void put_code_back(const v1::Job& job, const RunFolder& folder, v1::RestoreResponse& response) {
  if (!fs::exists(folder.code())) return;
  const fs::path root = fs::path(job.model().entry()).parent_path();
  for (const fs::path& path : fs::recursive_directory_iterator(folder.code())) {
    const fs::path own = path.lexically_relative(folder.code());
    if (fs::is_regular_file(path) && !own.native().starts_with('.') &&
        add_file(path, root / own, /*links=*/false))
      response.add_put_back(as_utf8((root / own).native()));
  }
}

}  // namespace

bool RestoredFiles::is_in_place(const v1::RunFiles::File& file) {
  try {
    const std::optional<v1::BackupWork::File> found = names_.describe(file.path());
    return found && (file.name().empty() || found->name() == file.name());
  } catch (const Error&) {
    return false;  // The path may lie in the home of a user who is not this one.
  }
}

std::optional<fs::path> RestoredFiles::source_of(const v1::RunFiles::File& file) {
  fs::path path = fetched_ / file.name();
  if (!is_good_.contains(file.name()))
    is_good_[file.name()] = fs::is_regular_file(path) && name_of_contents(path) == file.name();
  if (is_good_.at(file.name())) return path;
  return std::nullopt;
}

// Tokens that cannot be restored are made again by the resume.
void RestoredFiles::restore_tokens(const Files& files) {
  std::map<fs::path, Files> entries;
  for (v1::RunFiles::File* file : files) entries[*first_path(file->path()).begin()].push_back(file);
  for (const auto& [name, own] : entries) {
    if (fs::exists(home_.tokens() / name) ||
        !std::ranges::all_of(own, [&](const auto* file) { return source_of(*file).has_value(); }))
      continue;
    const ScratchFolder scratch(home_);
    for (const v1::RunFiles::File* file : own)
      add_file(fetched_ / file->name(), scratch / first_path(file->path()).native(),
               /*links=*/true);
    // The tokens of release 0.2.0 count as whole if their summary is their newest file.
    std::error_code absent;
    fs::last_write_time(scratch / name.native() / ".summary.json", fs::file_time_type::clock::now(),
                        absent);
    make_directories(home_.tokens());
    rename_durably(scratch / name.native(), home_.tokens() / name);
  }
}

std::vector<std::string> RestoredFiles::move_into_home(const Files& files, v1::StoredRun& record) {
  std::vector<std::string> lacking;
  if (std::ranges::all_of(files, [&](const auto* file) { return is_in_place(*file); }))
    return lacking;
  Hasher contents;
  bool has_any = false;
  for (const v1::RunFiles::File* file : files) {
    contents.add(first_path(file->path()).native() + '\n').add(file->name());
    has_any = has_any || source_of(*file);
    if (!source_of(*file) && !is_in_place(*file)) lacking.push_back(as_utf8(file->path()));
  }
  if (!has_any) return lacking;

  const fs::path root = home_.restored() / contents.hex().substr(0, 16);
  for (v1::RunFiles::File* file : files) {
    const fs::path to = root / first_path(file->path());
    if (const std::optional<fs::path> source = source_of(*file)) {
      add_file(*source, to, /*links=*/true);
    } else if (is_in_place(*file)) {
      add_file(file->path(), to, /*links=*/false);
    }
    file->set_path(to);
  }
  for (v1::Job* job : {record.mutable_run()->mutable_job(), record.mutable_written_job()}) {
    const std::string model = job->model().from();
    for (const JobPath& given : data_paths(*job)) {
      if (!is_download(*job, *given.path)) *given.path = root / first_path(*given.path);
    }
    for (const JobPath& given : model_paths(*job)) *given.path = root / first_path(*given.path);
    if (!model.empty()) move_model(*job, model, std::string(job->model().from()));
  }
  return lacking;
}

std::vector<std::string> RestoredFiles::put_back(const Files& files,
                                                 v1::RestoreResponse& response) {
  std::vector<std::string> lacking;
  for (const v1::RunFiles::File* file : files) {
    if (is_in_place(*file)) continue;
    const std::optional<fs::path> source = source_of(*file);
    if (source && add_file(*source, file->path(), /*links=*/false)) {
      response.add_put_back(as_utf8(file->path()));
    } else if (source) {
      const fs::path aside =
          home_.restored() / file->name().substr(0, 16) / first_path(file->path());
      add_file(*source, aside, /*links=*/true);
      lacking.push_back(as_utf8(fmt::format("{} (another file is there, and the run's own at {})",
                                            file->path(), aside.string())));
    } else {
      lacking.push_back(as_utf8(file->path()));
    }
  }
  return lacking;
}

void RestoredFiles::bring_back(v1::StoredRun& record, const RunFolder& folder,
                               v1::RestoreResponse& response) {
  v1::RunFiles list = read_run_files(folder);
  Files tokens;
  Files others;
  for (v1::RunFiles::File& file : *list.mutable_files())
    (file.path().starts_with('/') ? others : tokens).push_back(&file);
  restore_tokens(tokens);
  const v1::Run& run = record.run();
  const bool is_task = run.job().model().has_entry();
  if (is_task) put_code_back(run.job(), folder, response);
  const std::vector<std::string> lacking =
      is_task ? put_back(others, response) : move_into_home(others, record);
  if (list.files().empty()) return;
  write_run_files(folder, run.job(), list);
  if (!lacking.empty())
    response.add_warnings(fmt::format("run {} lacks {}", run.id(), first_few(lacking, 3)));
}

}  // namespace muond
