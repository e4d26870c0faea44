#include "common/process/python_command.h"

#include <absl/strings/str_split.h>
#include <fmt/format.h>
#include <unistd.h>

#include "common/formats/daemon_home.h"
#include "common/formats/text_file.h"
#include "common/process/failure.h"

namespace muond {
namespace {

constexpr const char* kStart = R"(import importlib.util, runpy, sys
sys.path[:] = filter(None, sys.path)
module, failure = sys.argv.pop(1), sys.argv.pop(1)
if not (importlib.util.find_spec("muond") and importlib.util.find_spec(module)):
    sys.exit(failure)
runpy.run_module(module, run_name="__main__")
)";

}  // namespace

std::string python_on_path() {
  const std::vector<std::string> folders =
      absl::StrSplit(environment_variable("PATH").value_or(""), ':', absl::SkipEmpty());
  for (const char* name : {"python", "python3"}) {
    for (const fs::path folder : folders) {
      if (::access((folder / name).c_str(), X_OK) == 0)
        return as_utf8(fs::absolute(folder / name).native());
    }
  }
  return {};
}

std::vector<std::string> python_command(const std::string& python, const std::string& key,
                                        const std::string& module) {
  const Error lacking(ErrorKind::kInvalid,
                      fmt::format("{} cannot import muond {}; install it there, or name another "
                                  "interpreter in {}",
                                  python, MUOND_VERSION, key),
                      key);
  return {python, "-u", "-c", kStart, module, failure_line(failure_of(lacking))};
}

}  // namespace muond
