#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>

namespace muond {

// Decides the gRPC status, the exit code, and whether a run is retried. New kinds go last: they
// travel between processes as numbers.
enum class ErrorKind : std::uint8_t {
  kInvalid,      // A bad job, argument or data file.
  kNotFound,     // No such run or checkpoint.
  kRefused,      // Well-formed, but the present state does not allow it.
  kStorage,      // A read or write failed.
  kDamaged,      // Stored bytes are not the ones that were written.
  kTransient,    // A peer or a link failed; another attempt may work.
  kOutOfMemory,  // The job does not fit its GPU.
};

// The message gives the subject, the value and the way out, and is shown to users as it is.
// Programs decide by the kind and the key, never by the message.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message, std::string key = {})
      : std::runtime_error(message), kind_(kind), key_(std::move(key)) {}

  [[nodiscard]] ErrorKind kind() const { return kind_; }
  // The job's key at fault, such as "data.train", or empty.
  [[nodiscard]] const std::string& key() const { return key_; }

 private:
  ErrorKind kind_;
  std::string key_;
};

}  // namespace muond
