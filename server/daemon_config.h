#pragma once

#include <functional>
#include <optional>

#include "core/base/file.h"
#include "muond/v1/config.pb.h"
#include "muond/v1/worker_link.pb.h"
#include "server/launch/children.h"

namespace muond {

// Reads the file, if there is one, and fills in every default. Throws kInvalid, also for a listener
// that would let strangers in.
[[nodiscard]] v1::DaemonConfig load_daemon_config(const std::optional<fs::path>& file,
                                                  const std::function<v1::HostReport()>& find_gpus,
                                                  Children& children);

}  // namespace muond
