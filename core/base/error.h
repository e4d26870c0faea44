#pragma once

#include <cerrno>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <system_error>
#include <utility>

namespace muond {

// Decides the gRPC status, the exit code, and whether a run is retried. New kinds go last: they
// travel between processes as numbers.
enum class ErrorKind : std::uint8_t {
  kInvalid,      // A bad job, argument or data file.
  kNotFound,     // No such run or checkpoint.
  kRefused,      // Well-formed, but the present state does not allow it.
  kUnreachable,  // A file call failed, and may work later. It says nothing about the file.
  kDamaged,      // Stored bytes are not the ones that were written.
  kTransient,    // A peer or a link failed; another attempt may work.
  kOutOfMemory,  // The job does not fit its GPU.
  kAbsent,       // The file system answered that there is no such file.
};

// The kind of a failed file call, by its errno.
[[nodiscard]] inline ErrorKind kind_of_errno(int code) {
  const bool is_answer =
      code == ENOENT || code == ENOTDIR || code == EISDIR || code == ELOOP || code == ENAMETOOLONG;
  return is_answer ? ErrorKind::kAbsent : ErrorKind::kUnreachable;
}

// The message gives the subject, the value and the way out, and is shown to users as it is.
// Programs decide by the kind and the key, never by the message.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message, std::string key = {})
      : std::runtime_error(message), kind_(kind), key_(std::move(key)) {}
  // From a failed call of std::filesystem.
  explicit Error(const std::system_error& error)
      : Error(kind_of_errno(error.code().value()), error.what()) {}

  [[nodiscard]] ErrorKind kind() const { return kind_; }
  // The job's key at fault, such as "data.train", or empty.
  [[nodiscard]] const std::string& key() const { return key_; }

 private:
  ErrorKind kind_;
  std::string key_;
};

}  // namespace muond
