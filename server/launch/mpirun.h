#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "common/run_folder.h"
#include "common/spawn.h"
#include "muond/v1/config.pb.h"
#include "muond/v1/worker_link.pb.h"

// All that the daemon knows of Open MPI: how to call it, and how to read what it prints.
namespace muond {

// mpirun ends its ranks, on other hosts too, within about a second of a failure or a SIGTERM.
inline constexpr double kMpirunGraceSeconds = 2;

// Of a job's text, the command holds nothing; workers read that from the run's folder.
// `scratch` is an existing folder for Open MPI's files, or empty.
[[nodiscard]] Command mpirun_command(const v1::DaemonConfig& config, const v1::Attempt& attempt,
                                     const RunFolder& folder, const std::filesystem::path& scratch);

// For a worker that talks to no other host. Where Open MPI links UCX, its memory hooks would take
// longer to install than LibTorch takes to load.
[[nodiscard]] inline std::map<std::string, std::string> without_network_hooks() {
  return {{"UCX_MEM_MMAP_HOOK_MODE", "none"}};
}

// The `mark` of an attempt's ProcessSession.
[[nodiscard]] std::string attempt_mark(const std::string& run, int attempt);

// The first cause of an attempt's failure, from its output and from what a rank `reported`. A rank
// that a signal killed comes before the peers that then missed it.
[[nodiscard]] std::optional<v1::Failure> diagnose(std::string_view output,
                                                  const std::optional<v1::Failure>& reported);

// The end of a program's output, as one line.
[[nodiscard]] std::string last_words(std::string_view output);

}  // namespace muond
