#pragma once

#include "core/base/error.h"

namespace muond {

// An exception in a task's own code.
class TaskError : public Error {
 public:
  TaskError(const std::string& message, std::string key, std::string traceback)
      : Error(ErrorKind::kInvalid, message, std::move(key)), traceback_(std::move(traceback)) {}

  [[nodiscard]] const std::string& traceback() const { return traceback_; }

 private:
  std::string traceback_;
};

}  // namespace muond
