#pragma once

#include <sys/types.h>

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace muond {

struct Command {
  // Passed as they are, never to a shell. The first is looked up on PATH.
  std::vector<std::string> arguments;
  // On top of this process's own environment, less the client's token and Slurm's filters.
  std::map<std::string, std::string> environment;
  // Standard output and error are appended here.
  std::filesystem::path output = "/dev/null";
};

// Starts a process as the leader of a new session, in the root folder, with default signal handling
// and none of this process's descriptors. The caller reaps it.
[[nodiscard]] pid_t spawn(const Command& command);

// Replaces this process with the command, which keeps its descriptors in place of `output`.
[[noreturn]] void become(const Command& command);

}  // namespace muond
