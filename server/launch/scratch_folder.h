#pragma once

#include <cstdlib>
#include <string>
#include <utility>

#include "common/formats/daemon_home.h"
#include "core/base/fail.h"

namespace muond {

// A new, empty folder on the state folder's file system, removed with the object.
class ScratchFolder {
 public:
  explicit ScratchFolder(const DaemonHome& home) : path_(home.scratch() / "XXXXXX") {
    if (::mkdtemp(path_.data()) == nullptr) fail_system("create a folder in", home.scratch());
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  [[nodiscard]] fs::path operator/(std::string_view name) const { return fs::path(path_) / name; }

 private:
  std::string path_;
};

}  // namespace muond
