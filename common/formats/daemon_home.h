#pragma once

#include <optional>
#include <string>

#include "core/base/file.h"

namespace muond {

// The daemon's state folder.
class DaemonHome {
 public:
  explicit DaemonHome(const fs::path& root);

  // $MUOND_HOME, or else muond in the XDG state folder.
  [[nodiscard]] static DaemonHome from_environment();

  [[nodiscard]] const fs::path& root() const { return root_; }
  [[nodiscard]] fs::path config() const { return root_ / "muond.yaml"; }
  [[nodiscard]] fs::path lock() const { return root_ / "muond.lock"; }
  [[nodiscard]] fs::path log() const { return root_ / "muond.log"; }
  [[nodiscard]] fs::path database() const { return root_ / "muond.db"; }
  [[nodiscard]] fs::path socket() const { return root_ / "muond.sock"; }
  [[nodiscard]] fs::path runs() const { return root_ / "runs"; }
  // Tokenized and downloaded data, by digest. Any of it can be made again.
  [[nodiscard]] fs::path tokens() const { return root_ / "tokens"; }
  // Data and models that a restore brought back. They may be the only copies, so they stay.
  [[nodiscard]] fs::path restored() const { return root_ / "restored"; }
  // The ids of the runs that were deleted here, one to a line. Only these are pruned from a backup.
  [[nodiscard]] fs::path deleted_runs() const { return root_ / "deleted-runs"; }
  // Only in a state folder that a backup made.
  [[nodiscard]] fs::path backup_mark() const { return root_ / "backup.json"; }
  // The dashboard's token, and the port that it was last served on.
  [[nodiscard]] fs::path dashboard_token() const { return root_ / "dashboard.token"; }
  [[nodiscard]] fs::path dashboard_port() const { return root_ / "dashboard.port"; }
  // While no daemon runs, this keeps an inode for the next one's socket.
  [[nodiscard]] fs::path spare() const { return root_ / "muond.spare"; }
  // Emptied at each start.
  [[nodiscard]] fs::path scratch() const { return root_ / "scratch"; }

  // Creates the folder, for its owner alone, if it is missing.
  void create() const;
  // Whether a daemon holds the lock.
  [[nodiscard]] bool is_served() const;

 private:
  fs::path root_;
};

// A gRPC address for a home's socket, good in this process while the object lives. It goes through
// a descriptor of the folder, since a socket's path holds only 107 bytes and gRPC parses it as a
// URI.
class SocketAddress {
 public:
  explicit SocketAddress(const DaemonHome& home);

  [[nodiscard]] const std::string& uri() const { return uri_; }

 private:
  File folder_;
  std::string uri_;
};

// An environment variable that is set and not empty.
[[nodiscard]] std::optional<std::string> environment_variable(const char* name);

// One of muond's programs, which are built and installed side by side.
// An absolute `name` stands as it is.
[[nodiscard]] fs::path sibling_program(std::string_view name);

}  // namespace muond
