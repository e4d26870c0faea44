#pragma once

#include <functional>
#include <string>

#include "core/base/file.h"

namespace muond {

// The digest of a file of `size` bytes. A run is bound to its inputs by it, and a backup names its
// files by it. `before_read` gets the offset of each block.
[[nodiscard]] std::string digest_of_contents(
    const File& file, std::int64_t size, const std::function<void(std::int64_t)>& before_read = {});

}  // namespace muond
