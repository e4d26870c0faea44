#include "common/process/python_command.h"

#include <fmt/format.h>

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
