#pragma once

#include "common/formats/run_folder.h"
#include "common/process/spawn.h"
#include "muond/v1/config.pb.h"
#include "muond/v1/worker_link.pb.h"
#include "server/launch/children.h"

namespace muond {

// The command that starts an attempt's ranks, and all that the daemon knows of Open MPI.

// mpirun ends its ranks, on other hosts too, within about a second of a failure or a SIGTERM.
inline constexpr double kMpirunGraceSeconds = 2;

using Places = google::protobuf::RepeatedPtrField<v1::RankPlace>;

// A single rank on this host is started directly, unless the config has settings for mpirun.
[[nodiscard]] bool needs_mpirun(const v1::DaemonConfig& config, const Places& places);

// Holds none of the job's text, which workers read from the run's folder. `scratch` is an existing
// folder for Open MPI's files, or empty.
[[nodiscard]] Command ranks_command(const v1::DaemonConfig& config, const v1::Attempt& attempt,
                                    const RunFolder& folder, const std::filesystem::path& scratch);

// Returns the version and the path of mpirun. Throws kRefused, naming the package to install,
// unless it is Open MPI's, of version 4.1 or later.
std::string check_mpirun(const v1::DaemonConfig& config, Children& children);

// The `mark` of an attempt's ProcessSession.
[[nodiscard]] std::string attempt_mark(const std::string& run, int attempt);

}  // namespace muond
