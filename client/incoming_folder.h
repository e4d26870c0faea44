#pragma once

#include <csignal>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "client/export_folder.h"

namespace muond {

// An export that arrives in pieces. It takes the place of an earlier one only at `commit`. Until
// then a failure, or a signal that ends the process, leaves the folder as it was.
class IncomingFolder {
 public:
  // Throws kRefused for a folder with files that no export wrote, unless `is_forced`. It takes over
  // some signals, so it is made before the process has other threads.
  IncomingFolder(const fs::path& folder, bool is_forced);
  IncomingFolder(const IncomingFolder&) = delete;
  IncomingFolder& operator=(const IncomingFolder&) = delete;
  ~IncomingFolder();

  // Drops what has arrived.
  void restart();
  // Throws kInvalid for a name that leads out of the folder.
  void append(const std::string& name, std::string_view bytes);
  // Returns where the user's own files went that were in the way, if any were.
  std::optional<fs::path> commit();

 private:
  [[nodiscard]] FolderSurvey survey() const;
  [[nodiscard]] fs::path arrived() const { return staging_ / "new"; }
  void open_staging();
  [[nodiscard]] bool swap_in_whole(const FolderSurvey& found) const;
  [[nodiscard]] std::optional<fs::path> move_in(const FolderSurvey& found) const;
  void clean_up();
  void watch(const std::stop_token& stop);

  fs::path folder_;
  bool is_forced_;
  fs::path staging_;
  // Held while the folders change, so that a signal waits for that.
  std::mutex mutex_;
  // On `staging_`, once that is this export's.
  std::optional<File> lock_;
  std::map<std::string, File> files_;
  sigset_t signals_{};
  std::jthread watcher_;
};

}  // namespace muond
