#pragma once

#include <c10/util/StringUtil.h>

#include "core/base/error.h"

namespace muond {

// Throws kInvalid, with the words joined. It serves the code that must build with LibTorch alone.
template <typename... Words>
void require(bool condition, const Words&... words) {
  if (!condition) throw Error(ErrorKind::kInvalid, c10::str(words...));
}

}  // namespace muond
