#pragma once

#include "core/base/error.h"
#include "core/base/join_words.h"

namespace muond {

// Throws kInvalid, with the words joined.
template <typename... Words>
void require(bool condition, const Words&... words) {
  if (!condition) throw Error(ErrorKind::kInvalid, join_words(words...));
}

}  // namespace muond
