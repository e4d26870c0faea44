#pragma once

#include "muond/v1/stored_run.pb.h"
#include "server/runs/backup/run_files.h"

namespace muond {

// A run as a backup is to have it. Its folder is made of links, so retention removes none of it.
struct StagedRun {
  v1::BackupWork::Put work;
  // By the name of each file: where the run reads it.
  std::map<std::string, std::string> paths;
  // What the copy will lack.
  std::vector<std::string> warnings;

  // Warns of these files, if there are any.
  void note_lacking(const std::vector<std::string>& files);
};

// RunCopy's `version`. That of a live run changes with its checkpoints, and not with its steps.
[[nodiscard]] std::string version_of(const v1::StoredRun& record, bool has_data);

// A live run is paused in the copy at its newest checkpoint. A checkpoint that `earlier` has not
// verified is read in full, and left out if it is damaged. With `names`, the copy has the data too.
// Of that, the files that `earlier` names are taken to be in the backup, and are not read.
[[nodiscard]] StagedRun stage_run(const DaemonHome& home, v1::StoredRun record,
                                  const v1::RunCopy& earlier, ContentNames* names,
                                  const RunFolder& to);

// For the record of a run that was live in `original`, beside a copy of its folder.
void pause_at_newest_checkpoint(v1::StoredRun& record, const RunFolder& copy,
                                const std::string& original);

}  // namespace muond
