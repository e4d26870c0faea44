#include "models/families/family.h"

#include <algorithm>

namespace muond {

const std::vector<Family>& all_families() {
  static const std::vector<Family> all{
#define MUOND_FAMILY(name) families::name(),
#include "families.inc"
  };
  return all;
}

const Family* find_family(std::string_view type) {
  const auto found = std::ranges::find(all_families(), type, &Family::type);
  return found == all_families().end() ? nullptr : &*found;
}

}  // namespace muond
