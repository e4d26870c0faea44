#pragma once

#include <memory>

#include "muond/v1/backup.pb.h"
#include "server/launch/model_helper.h"

namespace muond {

inline constexpr int kBackupFormatVersion = 1;

// Where a backup lies. Whatever is killed and when, it has the earlier or the later copy of each
// run, whole, and a file outlasts the copies that read it. Calls block, and throw CallerGone.
// backup.proto describes the messages.
class BackupPlace {
 public:
  virtual ~BackupPlace() = default;

  [[nodiscard]] virtual v1::BackupResult list(const v1::BackupWork::List& work) = 0;
  [[nodiscard]] virtual v1::BackupResult put(const v1::BackupWork::PutAll& work) = 0;
  [[nodiscard]] virtual v1::BackupResult get(const v1::BackupWork::Get& work) = 0;
  virtual void remove(const v1::BackupWork::Remove& work) = 0;
  // A new folder appears only now.
  virtual void finish() {}
};

// A state folder. To be written, it must be missing, empty or a backup, and no daemon may serve it.
[[nodiscard]] std::unique_ptr<BackupPlace> open_folder(const DaemonHome& home,
                                                       const fs::path& folder, bool writes);
// Whatever fsspec can reach.
[[nodiscard]] std::unique_ptr<BackupPlace> open_store(const ModelHelper& helper, std::string url);

}  // namespace muond
