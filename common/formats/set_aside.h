#pragma once

#include <cstdint>
#include <string_view>

#include "core/base/file.h"

namespace muond {

// The folder for what a restart cuts from a journal or passes over. Each entry stays until the run
// has a new checkpoint of its step or a later one.
class SetAside {
 public:
  SetAside(fs::path folder, int attempt) : folder_(std::move(folder)), attempt_(attempt) {}

  // Creates the folder, and returns the path in it for `name`.
  [[nodiscard]] fs::path place(std::string_view name, std::int64_t step) const;
  // The checkpoint of `step` has been committed.
  void clear_up_to(std::int64_t step) const;

 private:
  fs::path folder_;
  int attempt_;
};

}  // namespace muond
