#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace muond {

// Decides the gRPC status, the exit code, and whether a run is retried.
enum class ErrorKind : std::uint8_t {
  kInvalid,    // A bad job, argument or data file.
  kNotFound,   // No such run or checkpoint.
  kRefused,    // Well-formed, but the present state does not allow it.
  kStorage,    // A read or write failed.
  kDamaged,    // Stored bytes are not the ones that were written.
  kTransient,  // A peer or a link failed; another attempt may work.
};

// The message gives the subject, the value and the way out, and is shown to users as it is.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  [[nodiscard]] ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace muond
