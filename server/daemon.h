#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/formats/daemon_home.h"

namespace muond {

struct DaemonOptions {
  // Default: the state folder's muond.yaml, if there is one.
  std::optional<fs::path> config;
  // Leave after this long without a live run or a request.
  std::optional<double> idle_exit_seconds;
};

// Serves until a signal, a request or idleness ends it. Call it before any thread is started.
void run_daemon(const DaemonHome& home, const DaemonOptions& options);

// Rebuilds the database from the run folders, and returns lines that say what was done.
std::vector<std::string> recover(const DaemonHome& home);

}  // namespace muond
