#pragma once

#include <string>
#include <vector>

#include "muond/v1/job.pb.h"

namespace muond {

// A command for a job whose model is Python's runs inside that job's interpreter.
class PythonProcess {
 public:
  PythonProcess(std::vector<std::string> command, bool is_this_one)
      : command_(std::move(command)), is_this_one_(is_this_one) {}

  // If the job needs Python and this process is not yet that, replaces it with the interpreter,
  // which loads this library and runs the command from its start.
  void enter_for(const v1::Job& job) const;

  // In the interpreter: handles the signals that have been held back since `enter_for`.
  static void take_over_signals();

 private:
  std::vector<std::string> command_;
  bool is_this_one_;
};

}  // namespace muond
