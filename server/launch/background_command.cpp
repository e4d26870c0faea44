#include "server/launch/background_command.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <thread>

#include "core/base/fail.h"

namespace muond {
namespace {

fs::path path_of(int descriptor) { return fmt::format("/proc/self/fd/{}", descriptor); }

// The file is in memory, so that a full disk does not get in the way.
File nameless_file() {
  const int descriptor = ::memfd_create("output", MFD_CLOEXEC);
  if (descriptor < 0) fail_system("create", "a file in memory");
  File file(path_of(descriptor), O_RDONLY);
  ::close(descriptor);
  return file;
}

}  // namespace

BackgroundCommand::BackgroundCommand(Children& children, std::vector<std::string> arguments,
                                     double deadline_seconds,
                                     std::map<std::string, std::string> environment)
    : children_(children), program_(arguments.front()), seconds_left_(deadline_seconds) {
  try {
    output_.emplace(nameless_file());
    pid_ = children_.start(
        {std::move(arguments), std::move(environment), path_of(output_->descriptor())});
  } catch (const Error& error) {
    start_error_ = error.what();
  }
}

BackgroundCommand::~BackgroundCommand() {
  if (pid_ != 0) children_.abandon(pid_);
}

std::optional<BackgroundCommand::Result> BackgroundCommand::poll(double seconds) {
  if (pid_ == 0) return Result{false, start_error_, /*started=*/false};
  if (const std::optional<int> status = children_.take_status(pid_)) {
    pid_ = 0;
    return Result{*status == 0, output_->read_at(0, output_->size())};
  }
  seconds_left_ -= seconds;
  if (seconds_left_ > 0) return std::nullopt;
  children_.abandon(std::exchange(pid_, 0));
  return Result{false, program_ + " did not finish in time"};
}

BackgroundCommand::Result BackgroundCommand::wait() {
  constexpr std::chrono::duration<double> kPause(0.005);
  for (;; std::this_thread::sleep_for(kPause)) {
    if (const std::optional<Result> result = poll(kPause.count())) return *result;
  }
}

}  // namespace muond
