#include "server/runs/backup/run_files.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <regex>
#include <set>

#include "common/formats/experiment.h"
#include "common/formats/text_file.h"
#include "core/base/fail.h"
#include "core/base/file_digest.h"
#include "core/base/glob.h"
#include "core/base/hash.h"
#include "server/job/job_paths.h"
#include "server/launch/caller.h"

namespace muond {
namespace {

// By path: the digest that the run is bound to, or an empty one.
using Listing = std::map<fs::path, std::string>;

void add_tree(const fs::path& path, bool takes_hidden, Listing& files) {
  Caller::check();
  if (!fs::is_directory(path)) {
    if (fs::is_regular_file(path) || !fs::exists(path)) files.try_emplace(path);
    return;
  }
  const fs::path real = fs::canonical(path);
  for (const fs::path& entry : fs::directory_iterator(path)) {
    std::error_code leads_nowhere;
    const fs::path target = fs::canonical(entry, leads_nowhere);
    // Links are followed, as a data set's reader follows them, but not those to a folder above.
    if (leads_nowhere || std::ranges::mismatch(target, real).in1 == target.end()) continue;
    if (takes_hidden || !entry.filename().native().starts_with('.'))
      add_tree(entry, takes_hidden, files);
  }
}

void add_matches(const std::string& pattern, Listing& files) {
  const std::vector<fs::path> matches = matches_of(pattern);
  for (const fs::path& match : matches) add_tree(match, /*takes_hidden=*/false, files);
  if (matches.empty()) files.try_emplace(pattern);
}

// A model's folder often has its weights in other formats too. Those that count are inputs.
void add_model_folder(const fs::path& folder, Listing& files) {
  static const std::regex weights(
      R"(\.(safetensors|bin|pth?|ckpt|h5|msgpack|ot|onnx|gguf|tflite))");
  if (!fs::is_directory(folder)) return;
  for (const fs::path& path : fs::directory_iterator(folder)) {
    if (fs::is_regular_file(path) && !path.filename().native().starts_with('.') &&
        !std::regex_match(path.extension().native(), weights))
      files.try_emplace(path);
  }
}

Listing list_now(const DaemonHome& home, v1::Job job, const v1::Inputs& inputs) {
  Listing files;
  std::set<std::string> cached;
  for (const v1::Tokenized& source : job.data().tokenized()) {
    cached.insert(source.source());
    const fs::path folder = home.tokens() / fs::path(source.folder()).filename();
    if (fs::exists(folder)) add_tree(folder, /*takes_hidden=*/true, files);
  }
  const auto is_downloaded = [&](const fs::path& path) {
    return std::ranges::any_of(job.data().downloads(), [&](const v1::Download& download) {
      return path.native().starts_with(fs::path(download.path()).parent_path().native() + "/");
    });
  };
  std::set<std::string> bound;
  for (const v1::Inputs::File& file : inputs.files()) {
    if (cached.contains(file.key()) || is_downloaded(file.path())) continue;
    bound.insert(file.key());
    files[file.path()] = file.sampled() ? "" : file.digest();
  }
  for (const JobPath& given : data_paths(job)) {
    if (!bound.contains(given.key) && !is_downloaded(*given.path)) add_matches(*given.path, files);
  }
  for (const JobPath& given : model_paths(job)) {
    add_model_folder(*given.path, files);
    // An exported module's compiled code is no input, and lies in folders of its own.
    if (!bound.contains(given.key) || job.model().type() == "exported")
      add_tree(*given.path, /*takes_hidden=*/false, files);
  }
  for (const std::string& path : inputs.task_data()) add_tree(path, /*takes_hidden=*/false, files);
  return files;
}

std::string listed_for(const RunFolder& folder, v1::Job job) {
  Hasher digest;
  if (fs::exists(folder.inputs())) digest.add(read_file(folder.inputs()));
  for (const std::vector<JobPath>& paths : {data_paths(job), model_paths(job)}) {
    for (const JobPath& given : paths) digest.add(*given.path + '\n');
  }
  return digest.hex();
}

}  // namespace

std::int64_t changed_ns(const fs::path& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) {
    if (kind_of_errno(errno) != ErrorKind::kAbsent) fail_system("measure", path);
    return -1;
  }
  return S_ISREG(status.st_mode) ? status.st_ctim.tv_sec * 1'000'000'000 + status.st_ctim.tv_nsec
                                 : -1;
}

std::string name_of_contents(const fs::path& path) {
  const File file(path, O_RDONLY);
  const std::int64_t size = file.size();
  const std::string digest = digest_of_contents(file, size, [&](std::int64_t offset) {
    Caller::tell(as_utf8(fmt::format("reading {}: {}%", path.string(), 100 * offset / size)));
  });
  return fmt::format("{}-{}", digest, size);
}

std::optional<v1::BackupWork::File> ContentNames::describe(const fs::path& path) {
  constexpr std::size_t kMostFiles = 2'000'000;
  v1::BackupWork::File file;
  file.set_path(path);
  file.set_changed_ns(changed_ns(path));
  if (file.changed_ns() < 0) return std::nullopt;
  std::unique_lock lock(mutex_);
  if (const auto found = known_.find(path);
      found != known_.end() && found->second.changed_ns() == file.changed_ns())
    return found->second;
  lock.unlock();
  file.set_name(name_of_contents(path));
  if (changed_ns(path) != file.changed_ns()) return std::nullopt;
  lock.lock();
  if (known_.size() > kMostFiles) known_.clear();
  return known_[path] = file;
}

v1::RunFiles read_run_files(const RunFolder& folder) {
  v1::RunFiles files;
  if (fs::exists(folder.files()) && !files.ParseFromString(read_file(folder.files())))
    files.Clear();
  return files;
}

void write_run_files(const RunFolder& folder, const v1::Job& job, v1::RunFiles files) {
  files.set_listed_for(listed_for(folder, job));
  replace_file(folder.files(), files.SerializeAsString());
}

v1::RunFiles list_run_files(const DaemonHome& home, const v1::Run& run, ContentNames& names) {
  const RunFolder folder(home.runs() / run.id());
  v1::RunFiles list = read_run_files(folder);
  const bool has_all =
      std::ranges::none_of(list.files(), &std::string::empty, &v1::RunFiles::File::name);
  const std::string now = listed_for(folder, run.job());
  const bool is_current = list.listed_for() == now;
  if (is_current && has_all) return list;

  // Files that were missing are looked for again, and the others stay as they were found.
  std::map<std::string, std::string> found;
  for (const v1::RunFiles::File& file : list.files()) {
    if (is_current && !file.name().empty()) found[file.path()] = file.name();
  }
  for (const auto& [path, digest] : list_now(home, run.job(), read_inputs(folder.inputs()))) {
    const fs::path in_cache = path.lexically_relative(home.tokens());
    std::string& name = found[*in_cache.begin() == ".." ? path : in_cache];
    if (!name.empty()) continue;
    const std::optional<v1::BackupWork::File> file = names.describe(path);
    if (file && file->name().starts_with(digest)) name = file->name();
  }
  list.clear_files();
  for (const auto& [path, name] : found) {
    v1::RunFiles::File& file = *list.add_files();
    file.set_path(path);
    file.set_name(name);
  }
  list.set_listed_for(now);
  replace_file(folder.files(), list.SerializeAsString());
  return list;
}

}  // namespace muond
