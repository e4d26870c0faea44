#include "models/data/patience.h"

#include <algorithm>
#include <filesystem>
#include <thread>

#include "core/base/error.h"
#include "core/base/stopwatch.h"

namespace muond {
namespace {

constexpr std::chrono::milliseconds kFirstPause(50);
constexpr std::chrono::milliseconds kLongestPause(2000);

double patience_seconds = 0;
std::function<void(const std::string&)> tell_trouble;

void run_with_typed_errors(const std::function<void()>& work) {
  try {
    work();
  } catch (const std::filesystem::filesystem_error& error) {
    throw Error(error);
  }
}

}  // namespace

void set_patience(double seconds, std::function<void(const std::string&)> tell) {
  patience_seconds = seconds;
  tell_trouble = std::move(tell);
}

void patiently(const std::function<void()>& work) {
  const Stopwatch waited;
  for (auto pause = kFirstPause;; pause = std::min(2 * pause, kLongestPause)) {
    try {
      run_with_typed_errors(work);
      if (pause > kFirstPause) tell_trouble("");
      return;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kUnreachable || waited.seconds() >= patience_seconds) throw;
      tell_trouble(error.what());
    }
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace muond
