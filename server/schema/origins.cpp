#include "server/schema/origins.h"

#include "core/base/fail.h"

namespace muond {

const std::string& Origins::place_of(std::string key) const {
  while (!places_.contains(key)) {
    const std::size_t cut = key.find_last_of(".[");
    if (cut == std::string::npos) return source_;
    key.resize(cut);
  }
  return places_.at(key);
}

void Origins::refuse_with(const std::string& key, const std::string& problem) const {
  fail(ErrorKind::kInvalid, "{}: {}: {}", place_of(key), key, problem);
}

}  // namespace muond
