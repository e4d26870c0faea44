#include "server/launch/diagnosis.h"

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <cstring>

#include "common/formats/text_file.h"
#include "common/process/failure.h"

namespace muond {
namespace {

std::string one_line(std::string_view text) {
  return absl::StrJoin(absl::StrSplit(std::string(text), absl::ByAnyChar(" \t\r\n"),
                                      [](absl::string_view word) {
                                        return word.find_first_not_of('-') !=
                                               absl::string_view::npos;
                                      }),
                       " ");
}

v1::Failure killed_by(int signal, std::string_view output) {
  const std::string notice = last_notice(output);
  return failure(
      fmt::format(
          "a rank was killed by signal {} ({}){}{}", signal, strsignal(signal),
          signal == SIGKILL ? ", which is also how a host ends a process when memory runs out" : "",
          notice.empty() ? "" : ": " + notice),
      true);
}

}  // namespace

std::optional<v1::Failure> diagnose(std::string_view output,
                                    const std::optional<v1::Failure>& reported,
                                    std::optional<int> signal) {
  std::vector<v1::Failure> failures = failures_in(output);
  if (reported) failures.insert(failures.begin(), *reported);
  const auto lasting = std::ranges::find(failures, false, &v1::Failure::retry);
  if (lasting != failures.end()) return *lasting;
  // The other ranks only fail because this one has left.
  const auto unreachable =
      std::ranges::find(failures, v1::Failure::UNREACHABLE, &v1::Failure::cause);
  if (unreachable != failures.end()) return *unreachable;
  if (signal) return killed_by(*signal, output);
  return failures.empty() ? std::nullopt : std::optional(failures.front());
}

std::string last_notice(std::string_view output) {
  constexpr std::string_view kRule = "----------\n";
  const std::size_t end = output.rfind(kRule);
  const std::size_t start = output.substr(0, end).rfind(kRule);
  return start == std::string_view::npos ? "" : last_words(output.substr(start, end - start));
}

std::string last_words(std::string_view output) {
  constexpr std::size_t kLongest = 600;
  const std::string line = one_line(output);
  return as_utf8(line.size() <= kLongest ? line : "..." + line.substr(line.size() - kLongest));
}

}  // namespace muond
