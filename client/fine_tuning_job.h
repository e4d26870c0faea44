#pragma once

#include <string>
#include <string_view>

#include "client/commands.h"
#include "core/base/file.h"

namespace muond::commands {

// Fills in `form` for the arguments of `init --from`. It asks the daemon what kind of model that
// is, which also downloads one from the Hub, and how much data there is, which tokenizes it.
[[nodiscard]] std::string fine_tuning_job(std::string_view form, const fs::path& job,
                                          const Arguments& arguments);

// A path as the job file must give it, since a job's relative paths start at that file. It is
// quoted.
[[nodiscard]] std::string seen_from(const fs::path& job, const std::string& path,
                                    std::string_view flag);

}  // namespace muond::commands
