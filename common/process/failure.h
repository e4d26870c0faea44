#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/base/error.h"
#include "muond/v1/worker_link.pb.h"

namespace muond {

// How a process tells the daemon why it failed. It prints the failure as one line of JSON, since
// the daemon may be down and the run's folder out of reach.

[[nodiscard]] v1::Failure failure(const std::string& message, bool retry);

// Only kTransient and kUnreachable are worth a retry.
[[nodiscard]] v1::Failure failure_of(const Error& error);

[[nodiscard]] std::string failure_line(const v1::Failure& failure);

// To standard error, in one write.
void print_failure(const v1::Failure& failure);

// What `print_failure` has printed into a log, in order.
[[nodiscard]] std::vector<v1::Failure> failures_in(std::string_view output);

}  // namespace muond
