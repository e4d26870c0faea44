#pragma once

#include <memory>

#include "common/formats/run_folder.h"
#include "muond/v1/config.pb.h"
#include "server/launch/children.h"
#include "server/launch/launcher.h"

namespace muond {

// Runs mpirun, or a single rank, on the daemon's host. `config` and `children` outlive it.
[[nodiscard]] std::unique_ptr<Launcher> make_local_launcher(const v1::DaemonConfig& config,
                                                            const v1::StoredRun& record,
                                                            RunFolder folder, Children& children);

}  // namespace muond
