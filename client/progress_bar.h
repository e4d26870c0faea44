#pragma once

#include <set>
#include <string>

#include "common/stopwatch.h"
#include "muond/v1/run.pb.h"

namespace muond {

// Shows a run on standard error: as one line that is redrawn on a terminal, and elsewhere as a line
// every few seconds.
class ProgressBar {
 public:
  ProgressBar();

  void show(const v1::Run& run);
  // Says how the run stopped, and what to type next.
  void finish(const v1::Run& run);

 private:
  void draw(const v1::Run& run, bool is_last);

  bool on_terminal_;
  std::set<std::string> warnings_shown_;
  std::string last_phase_;
  std::string last_line_;
  Stopwatch since_line_;
};

}  // namespace muond
