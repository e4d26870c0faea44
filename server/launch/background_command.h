#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/base/file.h"
#include "server/launch/children.h"

namespace muond {

// A short command whose output the daemon wants, but must not wait for. It is killed at its
// deadline, or when this is destroyed.
class BackgroundCommand {
 public:
  struct Result {
    bool succeeded = false;
    // Standard output and error, or why it did not start or finish.
    std::string output;
    bool started = true;
  };

  BackgroundCommand(Children& children, std::vector<std::string> arguments, double deadline_seconds,
                    std::map<std::string, std::string> environment = {});
  BackgroundCommand(const BackgroundCommand&) = delete;
  BackgroundCommand& operator=(const BackgroundCommand&) = delete;
  ~BackgroundCommand();

  // Call at short intervals, with the time since the last call, until it gives the result.
  [[nodiscard]] std::optional<Result> poll(double seconds);

  [[nodiscard]] Result wait();

 private:
  Children& children_;
  std::string program_;
  double seconds_left_;
  std::optional<File> output_;
  pid_t pid_ = 0;
  std::string start_error_;
};

}  // namespace muond
