#include "common/formats/daemon_home.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cstdlib>

#include "core/base/fail.h"

namespace muond {

DaemonHome::DaemonHome(const fs::path& root) : root_(fs::weakly_canonical(fs::absolute(root))) {
  if (!root_.has_filename()) root_ = root_.parent_path();
}

DaemonHome DaemonHome::from_environment() {
  if (const auto home = environment_variable("MUOND_HOME")) return DaemonHome(*home);
  if (const auto state = environment_variable("XDG_STATE_HOME")) {
    return DaemonHome(fs::path(*state) / "muond");
  }
  if (const auto user = environment_variable("HOME")) {
    return DaemonHome(fs::path(*user) / ".local/state/muond");
  }
  fail(ErrorKind::kInvalid, "there is no state folder: set MUOND_HOME or HOME");
}

void DaemonHome::create() const {
  make_directories(root_.parent_path());
  if (::mkdir(root_.c_str(), 0700) != 0 && errno != EEXIST) fail_system("create", root_);
}

bool DaemonHome::is_served() const {
  return fs::exists(lock()) && !File(lock(), O_RDWR).try_lock();
}

SocketAddress::SocketAddress(const DaemonHome& home)
    : folder_(home.root(), O_PATH | O_DIRECTORY),
      uri_(fmt::format("unix:/proc/self/fd/{}/{}", folder_.descriptor(),
                       home.socket().filename().string())) {}

std::optional<std::string> environment_variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

fs::path sibling_program(std::string_view name) {
  return fs::read_symlink("/proc/self/exe").parent_path() / name;
}

}  // namespace muond
