#pragma once

#include <string>

namespace muond {

// The version, commit and sources of this worker, and the versions of the libraries that compute
// for it. Two builds with one description give the same bits.
[[nodiscard]] std::string describe_build(bool with_cuda);

}  // namespace muond
