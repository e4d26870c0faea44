#include "client/incoming_folder.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <functional>
#include <vector>

#include "common/process/secrets.h"
#include "core/base/fail.h"
#include "core/base/wording.h"

namespace muond {
namespace {

constexpr const char* kAside = "replaced-";

// A folder cannot be swapped while it is a mount point, and should not under the user's shell.
bool may_be_swapped(const fs::path& folder) {
  struct stat own{};
  struct stat above{};
  if (::stat(folder.c_str(), &own) != 0) return true;
  return ::stat(folder.parent_path().c_str(), &above) == 0 && own.st_dev == above.st_dev &&
         ::access(folder.parent_path().c_str(), W_OK) == 0 && !fs::equivalent(folder, ".");
}

bool is_config(const std::string& name) {
  return name == "config.json" || name == "adapter_config.json";
}

}  // namespace

IncomingFolder::IncomingFolder(const fs::path& folder, bool is_forced)
    : folder_(fs::weakly_canonical(fs::absolute(folder))), is_forced_(is_forced) {
  if (!folder_.has_filename()) folder_ = folder_.parent_path();
  if (fs::exists(fs::symlink_status(folder_)) && !fs::is_directory(folder_))
    fail(ErrorKind::kRefused, "{} is no folder", folder.string());
  staging_ =
      survey().foreign.empty() && may_be_swapped(folder_)
          ? folder_.parent_path() / fmt::format(".{}{}", folder_.filename().string(), kExportList)
          : folder_ / fmt::format("{}-staging", kExportList);
  sigemptyset(&signals_);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action{};
    ::sigaction(signal, nullptr, &action);
    if (action.sa_handler != SIG_IGN) sigaddset(&signals_, signal);
  }
  pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
  watcher_ = std::jthread(std::bind_front(&IncomingFolder::watch, this));
}

IncomingFolder::~IncomingFolder() {
  watcher_ = {};
  clean_up();
  pthread_sigmask(SIG_UNBLOCK, &signals_, nullptr);
}

void IncomingFolder::watch(const std::stop_token& stop) {
  const timespec patience{0, 20'000'000};
  while (!stop.stop_requested()) {
    const int signal = sigtimedwait(&signals_, nullptr, &patience);
    if (signal <= 0) continue;
    const std::scoped_lock lock(mutex_);
    clean_up();
    pthread_sigmask(SIG_UNBLOCK, &signals_, nullptr);
    std::ignore = std::raise(signal);
  }
}

void IncomingFolder::clean_up() {
  files_.clear();
  std::error_code ignored;
  if (lock_) fs::remove_all(staging_, ignored);
}

FolderSurvey IncomingFolder::survey() const {
  FolderSurvey found = survey_folder(folder_);
  std::vector<std::string> unknown(found.foreign.begin(), found.foreign.end());
  std::erase_if(unknown, [](const std::string& name) { return name.starts_with(kAside); });
  if (unknown.empty() || is_forced_) return found;
  fail(ErrorKind::kRefused,
       "{} holds {}, which muond did not export, or which has been edited since; choose another "
       "folder, or give --force, which moves aside what the export would replace or be loaded with",
       folder_.string(), first_few(unknown, 3));
}

void IncomingFolder::open_staging() {
  make_directories(staging_);
  File lock(staging_ / "lock", O_RDWR | O_CREAT);
  if (!lock.try_lock())
    fail(ErrorKind::kRefused, "another export is writing to {}", folder_.string());
  lock_.emplace(std::move(lock));
  fs::remove_all(arrived());
}

void IncomingFolder::restart() {
  const std::scoped_lock lock(mutex_);
  files_.clear();
  if (lock_) fs::remove_all(arrived());
}

void IncomingFolder::append(const std::string& name, std::string_view bytes) {
  if (name.starts_with('/') || ("/" + name).find("/.") != std::string::npos)
    fail(ErrorKind::kInvalid, "the daemon sent a file named {}, which is no plain name", name);
  const std::scoped_lock lock(mutex_);
  if (!lock_) open_staging();
  if (!files_.contains(name)) make_directories((arrived() / name).parent_path());
  files_.try_emplace(name, arrived() / name, O_WRONLY | O_CREAT | O_TRUNC)
      .first->second.write(bytes);
}

std::optional<fs::path> IncomingFolder::commit() {
  const std::scoped_lock lock(mutex_);
  for (auto& [name, file] : files_) file.sync();
  write_export_list(arrived());
  // The folder may have changed while the export arrived.
  const FolderSurvey found = survey();
  return swap_in_whole(found) ? std::nullopt : move_in(found);
}

bool IncomingFolder::swap_in_whole(const FolderSurvey& found) const {
  if (!found.foreign.empty() || staging_.parent_path() == folder_) return false;
  if (!fs::exists(folder_)) {
    rename_durably(arrived(), folder_);
    return true;
  }
  fs::permissions(arrived(), fs::status(folder_).permissions());
  // Network file systems have no such call.
  if (::renameat2(AT_FDCWD, arrived().c_str(), AT_FDCWD, folder_.c_str(), RENAME_EXCHANGE) != 0)
    return false;
  sync_directory(folder_.parent_path());
  return true;
}

// The config goes first and comes last. So a crash in between leaves a folder that does not load,
// and never one that loads a mixture of two exports.
std::optional<fs::path> IncomingFolder::move_in(const FolderSurvey& found) const {
  const fs::path aside = folder_ / (kAside + random_hex(3));
  const std::vector<fs::path> coming(fs::directory_iterator(arrived()), {});
  for (const bool takes_configs : {true, false}) {
    for (const std::string& name : found.exported) {
      if (is_config(name) == takes_configs && name != kExportList) fs::remove_all(folder_ / name);
    }
    for (const std::string& name : found.foreign) {
      const bool is_in_the_way = is_loaded_with_model(name) || fs::exists(arrived() / name);
      if (is_config(name) != takes_configs || !is_in_the_way) continue;
      make_directories(aside);
      rename_durably(folder_ / name, aside / name);
    }
    sync_directory(folder_);
  }
  rename_durably(arrived() / kExportList, folder_ / kExportList);
  for (const bool takes_configs : {false, true}) {
    for (const fs::path& path : coming) {
      if (is_config(path.filename()) == takes_configs && path.filename() != kExportList)
        rename_durably(path, folder_ / path.filename());
    }
  }
  return fs::exists(aside) ? std::optional(aside) : std::nullopt;
}

}  // namespace muond
