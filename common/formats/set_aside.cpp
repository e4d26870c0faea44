#include "common/formats/set_aside.h"

#include <fmt/format.h>

#include <charconv>

namespace muond {

fs::path SetAside::place(std::string_view name, std::int64_t step) const {
  make_directories(folder_);
  return folder_ / fmt::format("{:08}-attempt-{}-{}", step, attempt_, name);
}

void SetAside::clear_up_to(std::int64_t step) const {
  if (!fs::exists(folder_)) return;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) {
    const std::string name = entry.path().filename();
    std::int64_t its_step = INT64_MAX;
    std::from_chars(name.data(), name.data() + name.size(), its_step);
    if (its_step <= step) fs::remove_all(entry);
  }
  if (fs::is_empty(folder_)) fs::remove(folder_);
}

}  // namespace muond
