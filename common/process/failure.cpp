#include "common/process/failure.h"

#include <iostream>

#include "common/formats/json.h"
#include "common/formats/text_file.h"

namespace muond {
namespace {

// python/muond/_failure.py prints it too.
constexpr std::string_view kLineStart = "muond failure: ";

static_assert(v1::Failure::Cause_MAX == static_cast<int>(ErrorKind::kAbsent) + 1);

}  // namespace

v1::Failure failure(const std::string& message, bool retry) {
  v1::Failure result;
  result.set_message(as_utf8(message));
  result.set_retry(retry);
  return result;
}

v1::Failure failure_of(const Error& error) {
  v1::Failure result = failure(error.what(), error.kind() == ErrorKind::kTransient ||
                                                 error.kind() == ErrorKind::kUnreachable);
  result.set_cause(static_cast<v1::Failure::Cause>(static_cast<int>(error.kind()) + 1));
  result.set_key(error.key());
  return result;
}

std::string failure_line(const v1::Failure& failure) {
  return std::string(kLineStart) + to_json(failure);
}

void print_failure(const v1::Failure& failure) { std::cerr << failure_line(failure) + "\n"; }

std::vector<v1::Failure> failures_in(std::string_view output) {
  std::vector<v1::Failure> failures;
  for (std::size_t at = 0; (at = output.find(kLineStart)) != std::string_view::npos;) {
    output.remove_prefix(at + kLineStart.size());
    try {
      from_json(output.substr(0, output.find('\n')), "a failure", failures.emplace_back());
    } catch (const Error&) {
      failures.pop_back();  // A process was killed while it wrote the line.
    }
  }
  return failures;
}

}  // namespace muond
