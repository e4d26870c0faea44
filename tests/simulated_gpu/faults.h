#pragma once

#include <c10/util/Exception.h>

#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace simulated_gpu {

// The exit status of a process that broke a rule where no exception can be thrown.
inline constexpr int kFaultStatus = 97;

// Reports what a GPU would refuse, or might get wrong. The message is also printed, so that a test
// finds it in the log of a run that restarted and then succeeded.
template <typename... Words>
[[noreturn]] void fault(const Words&... words) {
  const std::string message = c10::str("simulated GPU fault: ", words...);
  std::fprintf(stderr, "%s\n", message.c_str());
  C10_THROW_ERROR(Error, message);
}

// The same for a signal handler, a deleter or a kernel's thread.
[[noreturn]] inline void fatal_fault(std::string_view message) {
  std::fprintf(stderr, "simulated GPU fault: %.*s\n", static_cast<int>(message.size()),
               message.data());
  std::_Exit(kFaultStatus);
}

// Whether $SIMULATED_GPU_DEFECT asks for a broken device, to show that a check can fail.
[[nodiscard]] inline bool has_defect(std::string_view name) {
  static const char* const chosen = std::getenv("SIMULATED_GPU_DEFECT");
  return chosen != nullptr && name == chosen;
}

}  // namespace simulated_gpu
