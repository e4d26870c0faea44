#pragma once

#include <map>
#include <set>
#include <string>

#include "core/base/stopwatch.h"
#include "muond/v1/run.pb.h"

namespace muond {

// Shows a run on standard error: as a loss curve and a bar that are redrawn on a terminal, and
// elsewhere as a line every few seconds.
class ProgressBar {
 public:
  ProgressBar();

  [[nodiscard]] bool has_curve() const { return on_terminal_; }
  void add_loss(std::int64_t step, double loss);
  void show(const v1::Run& run);
  // Says how the run stopped, and what to type next.
  void finish(const v1::Run& run);

 private:
  void draw(const v1::Run& run, bool is_last);

  bool on_terminal_;
  std::set<std::string> warnings_shown_;
  std::map<std::int64_t, double> losses_;
  int curve_lines_drawn_ = 0;
  std::string last_phase_;
  std::string last_line_;
  Stopwatch since_line_;
};

}  // namespace muond
