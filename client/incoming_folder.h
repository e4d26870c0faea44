#pragma once

#include <map>
#include <set>
#include <string>

#include "core/base/file.h"

namespace muond {

// Files that arrive in pieces. They take their names only at `commit`, so a broken transfer leaves
// what the folder had before.
class IncomingFolder {
 public:
  explicit IncomingFolder(fs::path folder);
  IncomingFolder(const IncomingFolder&) = delete;
  IncomingFolder& operator=(const IncomingFolder&) = delete;
  ~IncomingFolder();

  // Throws kInvalid for a name that is a path.
  void append(const std::string& name, std::string_view bytes);
  // Returns the names.
  std::set<std::string> commit();

 private:
  [[nodiscard]] fs::path partial(const std::string& name) const;

  fs::path folder_;
  std::map<std::string, File> files_;
};

}  // namespace muond
