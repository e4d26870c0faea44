#pragma once

#include <iostream>

#include "client/commands.h"
#include "client/plan_report.h"
#include "client/reports.h"
#include "client/text.h"
#include "common/formats/json.h"

// How several commands answer.
namespace muond::commands {

inline void print_json(const std::string& json) { std::cout << escaped_controls(json) << "\n"; }

template <typename Message>
int print(const Arguments& arguments, const Message& message) {
  if (arguments.json) {
    print_json(to_json(message, 2));
  } else {
    std::cout << report(message);
  }
  return 0;
}

template <typename Message>
void warn(const Message& message) {
  for (const std::string& warning : message.warnings())
    std::cerr << "warning: " + printable(warning) + "\n";
}

inline void tell_error(const v1::Run& run) {
  if (!run.error().empty())
    std::cerr << "muonctl: " + printable(run.error()) + "\n" + printable_lines(run.traceback());
}

[[nodiscard]] inline int exit_status(const v1::Run& run) {
  return run.state() == v1::Run::succeeded || run.state() == v1::Run::paused ? 0 : 1;
}

}  // namespace muond::commands
