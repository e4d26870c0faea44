#include "client/incoming_folder.h"

#include <fcntl.h>
#include <unistd.h>

#include "core/base/fail.h"

namespace muond {

IncomingFolder::IncomingFolder(fs::path folder) : folder_(std::move(folder)) {
  make_directories(folder_);
}

IncomingFolder::~IncomingFolder() {
  std::error_code ignored;
  for (const auto& [name, file] : files_) fs::remove(partial(name), ignored);
}

fs::path IncomingFolder::partial(const std::string& name) const {
  return folder_ / fmt::format(".{}.{}.partial", name, ::getpid());
}

void IncomingFolder::append(const std::string& name, std::string_view bytes) {
  if (name.find('/') != std::string::npos || name.starts_with('.')) {
    fail(ErrorKind::kInvalid, "the daemon sent a file named {}, which is no plain name", name);
  }
  files_.try_emplace(name, partial(name), O_WRONLY | O_CREAT | O_TRUNC).first->second.write(bytes);
}

std::set<std::string> IncomingFolder::commit() {
  for (auto& [name, file] : files_) file.sync();
  std::set<std::string> names;
  for (const auto& [name, file] : files_) {
    rename_durably(partial(name), folder_ / name);
    names.insert(name);
  }
  return names;
}

}  // namespace muond
