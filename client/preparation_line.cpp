#include "client/preparation_line.h"

#include <unistd.h>

#include <condition_variable>
#include <iostream>

#include "client/connection.h"
#include "client/text.h"
#include "core/base/error.h"
#include "core/base/stopwatch.h"

namespace muond {
namespace {

using namespace std::chrono_literals;

constexpr double kSecondsBetweenLines = 10;

void show(const std::stop_token& stop) {
  const bool is_terminal = ::isatty(STDERR_FILENO) != 0;
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any never;
  std::optional<Connection> daemon;
  std::optional<Stopwatch> since_line;
  std::string subject;
  while (!never.wait_for(lock, stop, 500ms, [&] { return stop.stop_requested(); })) {
    if (!daemon) daemon.emplace();
    const std::optional<v1::DaemonStatus> status = daemon->glance();
    if (!status || status->preparing().empty()) continue;
    const std::string line = printable(status->preparing(0));
    const std::string activity = line.substr(0, line.rfind(':'));
    const bool is_news = std::exchange(subject, activity) != activity;
    if (!is_terminal && !is_news && since_line && since_line->seconds() < kSecondsBetweenLines)
      continue;
    std::cerr << (is_terminal ? "\r" + line + "\033[K" : line + "\n");
    since_line.emplace();
  }
  if (is_terminal && since_line) std::cerr << "\r\033[K";
}

}  // namespace

PreparationLine::PreparationLine()
    : thread_([](const std::stop_token& stop) {
        try {
          show(stop);
        } catch (const Error&) {
          return;  // The request itself reports what is wrong with the connection.
        }
      }) {}

}  // namespace muond
