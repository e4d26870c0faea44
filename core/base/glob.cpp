#include "core/base/glob.h"

#include <dirent.h>
#include <glob.h>
#include <sys/stat.h>

#include <regex>

#include "core/base/fail.h"

namespace muond {

std::vector<fs::path> matches_of(const std::string& pattern) {
  if (fs::exists(pattern)) return {pattern};
  fs::path folder = pattern;
  while (folder.has_relative_path() && !fs::exists(folder)) folder = folder.parent_path();
  const std::string escaped =
      std::regex_replace(folder.string(), std::regex(R"([\\*?[])"), R"(\$&)") +
      pattern.substr(folder.native().size());
  glob_t found{};
  // glob(3) takes a failed call for "no match", which would drop files from the data in silence.
  static thread_local int failure = 0;
  static constexpr auto kNote = [](auto result, bool has_failed) {
    if (has_failed && errno != 0 && kind_of_errno(errno) != ErrorKind::kAbsent) failure = errno;
    return result;
  };
  failure = 0;
  found.gl_opendir = [](const char* path) -> void* {
    DIR* listing = ::opendir(path);
    return kNote(listing, listing == nullptr);
  };
  found.gl_readdir = [](void* listing) {
    errno = 0;
    dirent* entry = ::readdir(static_cast<DIR*>(listing));
    return kNote(entry, entry == nullptr);
  };
  found.gl_closedir = [](void* listing) { ::closedir(static_cast<DIR*>(listing)); };
  found.gl_stat = found.gl_lstat = [](const char* path, struct stat* status) {
    const int result = ::stat(path, status);
    return kNote(result, result != 0);
  };
  ::glob(escaped.c_str(), GLOB_NOSORT | GLOB_ALTDIRFUNC, nullptr, &found);
  std::vector<fs::path> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  ::globfree(&found);
  if (failure != 0) fail_system("list", pattern, failure);
  return paths;
}

}  // namespace muond
