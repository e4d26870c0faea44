#pragma once

#include <string>
#include <string_view>

namespace muond {

// `bytes` bytes from the kernel's generator, as hex digits.
[[nodiscard]] std::string random_hex(std::size_t bytes);

// Compares in a time that does not depend on where they differ. An empty `expected` matches
// nothing.
[[nodiscard]] bool is_same_secret(std::string_view given, std::string_view expected);

}  // namespace muond
