#pragma once

#include <string_view>

// How muon-worker tells the daemon of a failure where it has no link to it.
namespace muond::worker_protocol {

// Each starts a line on standard error, and the message follows.
inline constexpr std::string_view kFatalPrefix = "muon-worker: fatal: ";
inline constexpr std::string_view kRetryPrefix = "muon-worker: error: ";

// The exit status for an ErrorKind::kInvalid. Any other failure gives 1.
inline constexpr int kExitInvalid = 2;

}  // namespace muond::worker_protocol
