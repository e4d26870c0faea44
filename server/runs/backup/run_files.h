#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "common/formats/daemon_home.h"
#include "common/formats/run_folder.h"
#include "muond/v1/backup.pb.h"
#include "muond/v1/job.pb.h"

// The files that a run reads from outside its folder: data, tokens, and the model that it started
// from. Copies of URLs are not among them, since their store has them.
namespace muond {

// The file's status change time, which every write moves. -1 if there is no regular file.
[[nodiscard]] std::int64_t changed_ns(const fs::path& path);

// DIGEST-BYTES, as in RunFiles. It reads the whole file, and throws CallerGone.
[[nodiscard]] std::string name_of_contents(const fs::path& path);

// Reads each file only once for as long as it is unchanged. Thread-safe.
class ContentNames {
 public:
  // Nothing for a file that is absent, or is being written.
  [[nodiscard]] std::optional<v1::BackupWork::File> describe(const fs::path& path);

 private:
  std::mutex mutex_;
  std::map<fs::path, v1::BackupWork::File> known_;
};

// Empty if the folder has no list.
[[nodiscard]] v1::RunFiles read_run_files(const RunFolder& folder);
// The list then holds for this job, and for the folder's inputs as they are now.
void write_run_files(const RunFolder& folder, const v1::Job& job, v1::RunFiles files);

// The list is made once, and kept in the run's folder, so that a file which is later changed or
// removed stays in the backup as the run read it.
[[nodiscard]] v1::RunFiles list_run_files(const DaemonHome& home, const v1::Run& run,
                                          ContentNames& names);

[[nodiscard]] inline fs::path path_of(const DaemonHome& home, const v1::RunFiles::File& file) {
  return home.tokens() / file.path();
}

}  // namespace muond
