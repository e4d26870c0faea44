#pragma once

#include "muond/v1/coordinator.pb.h"
#include "muond/v1/stored_run.pb.h"
#include "server/runs/backup/run_files.h"

namespace muond {

// Gives restored runs the files that they read. It overwrites nothing.
//
// A job whose files are all in place stays as it is. Otherwise they go into the state folder, and
// the job is pointed there. A task finds its files by paths of its own, so those that are missing
// are put back where they were.
class RestoredFiles {
 public:
  // `fetched` has the backup's files by name.
  RestoredFiles(DaemonHome home, fs::path fetched)
      : home_(std::move(home)), fetched_(std::move(fetched)) {}

  void bring_back(v1::StoredRun& record, const RunFolder& folder, v1::RestoreResponse& response);

 private:
  using Files = std::vector<v1::RunFiles::File*>;

  [[nodiscard]] bool is_in_place(const v1::RunFiles::File& file);
  // Nothing if the backup lacks it, or has it damaged.
  [[nodiscard]] std::optional<fs::path> source_of(const v1::RunFiles::File& file);

  void restore_tokens(const Files& files);
  // Both return the files that the run still lacks.
  std::vector<std::string> move_into_home(const Files& files, v1::StoredRun& record);
  std::vector<std::string> put_back(const Files& files, v1::RestoreResponse& response);

  DaemonHome home_;
  fs::path fetched_;
  ContentNames names_;
  std::map<std::string, bool> is_good_;
};

}  // namespace muond
