#pragma once

#include <fmt/format.h>

#include <cerrno>
#include <filesystem>
#include <string_view>
#include <system_error>
#include <utility>

#include "core/base/error.h"

namespace muond {

template <typename... Args>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(kind, fmt::format(format, std::forward<Args>(args)...));
}

// Throws kInvalid as "KEY: problem", for a key of the job.
template <typename... Args>
[[noreturn]] void refuse_key(const std::string& key, fmt::format_string<Args...> format,
                             Args&&... args) {
  throw Error(ErrorKind::kInvalid, key + ": " + fmt::format(format, std::forward<Args>(args)...),
              key);
}

// Reports a failed system call: "cannot write PATH: No space left on device".
[[noreturn]] inline void fail_system(std::string_view action, const std::filesystem::path& path,
                                     int code = errno) {
  fail(kind_of_errno(code), "cannot {} {}: {}", action, path.string(),
       std::generic_category().message(code));
}

}  // namespace muond
