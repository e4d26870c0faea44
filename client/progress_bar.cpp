#include "client/progress_bar.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <iostream>

#include "client/text.h"
#include "common/formats/daemon_home.h"

namespace muond {
namespace {

constexpr double kSecondsBetweenLines = 5;
constexpr int kWidestBar = 30;
constexpr int kCurveLines = 6;
constexpr std::size_t kMostLosses = 4096;

int terminal_width() {
  winsize size{};
  return ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 100;
}

std::string measurements(const v1::Run& run) {
  std::string text = fmt::format("{}/{}", run.step(), run.steps());
  if (run.state() != v1::Run::running) text += " " + v1::Run::State_Name(run.state());
  if (!run.waiting_reason().empty()) return text + ": " + printable(run.waiting_reason());
  if (run.has_loss()) text += fmt::format(" loss {:.4f}", run.loss());
  if (run.has_lr_muon()) text += fmt::format(" lr_muon {:.2g}", run.lr_muon());
  if (run.has_lr_adamw()) text += fmt::format(" lr_adamw {:.2g}", run.lr_adamw());
  if (run.has_tokens_per_second()) text += " " + with_prefix(run.tokens_per_second()) + " tokens/s";
  if (run.has_seconds_left()) text += " " + duration_text(run.seconds_left()) + " left";
  return text;
}

std::string bar(const v1::Run& run, int width) {
  if (width < 5) return {};
  const auto done = static_cast<int>(width * run.step() / std::max<std::int64_t>(1, run.steps()));
  return fmt::format("[{:-<{}}] ", std::string(done, '#'), width);
}

// Draws the losses in block characters, with the highest and the lowest value on the left.
std::string curve(const std::map<std::int64_t, double>& losses, int width) {
  constexpr std::array kEighths{" ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  if (losses.size() < 2 || width < 10) return {};
  const std::int64_t first = losses.begin()->first;
  const std::int64_t span = losses.rbegin()->first - first;
  std::vector<double> columns(width, -HUGE_VAL);
  for (const auto& [step, loss] : losses) {
    double& column = columns[(step - first) * (width - 1) / span];
    column = std::max(column, loss);
  }
  for (int x = 1; x < width; ++x) columns[x] = std::isinf(columns[x]) ? columns[x - 1] : columns[x];
  const auto [low, high] = std::ranges::minmax(columns);
  std::string text;
  for (int line = kCurveLines - 1; line >= 0; --line) {
    const bool is_end = line == 0 || line == kCurveLines - 1;
    text += fmt::format("{:>9} ", is_end ? fmt::format("{:.4g}", line == 0 ? low : high) : "");
    for (const double loss : columns) {
      const double height =
          1 + (high > low ? (loss - low) / (high - low) : 0) * (8 * kCurveLines - 1);
      text += kEighths.at(std::clamp(static_cast<int>(height) - 8 * line, 0, 8));
    }
    text += "\n";
  }
  return text;
}

}  // namespace

ProgressBar::ProgressBar()
    : on_terminal_(::isatty(STDERR_FILENO) != 0 && environment_variable("TERM") != "dumb") {}

void ProgressBar::add_loss(std::int64_t step, double loss) {
  losses_[step] = loss;
  if (losses_.size() <= kMostLosses) return;
  std::erase_if(losses_, [drop = true](const auto&) mutable { return drop = !drop; });
}

void ProgressBar::show(const v1::Run& run) { draw(run, false); }

void ProgressBar::draw(const v1::Run& run, bool is_last) {
  std::string warnings;
  for (const std::string& warning : run.warnings()) {
    if (warnings_shown_.insert(warning).second)
      warnings += fmt::format("warning: {}\n", printable(warning));
  }
  const std::string text = measurements(run);
  if (on_terminal_) {
    if (run.has_loss()) add_loss(run.step(), run.loss());
    const int width = terminal_width() - 1;
    const int room = std::min(kWidestBar, (width - static_cast<int>(text.size()) - 3) / 5 * 5);
    const std::string chart = curve(losses_, std::min(width - 10, 70));
    const int up = std::exchange(curve_lines_drawn_, chart.empty() ? 0 : kCurveLines);
    std::cerr << fmt::format("\r{}\x1b[J{}{}{:.{}}{}", up > 0 ? fmt::format("\x1b[{}A", up) : "",
                             warnings, chart, bar(run, room) + text, width, is_last ? "\n" : "");
    return;
  }
  std::cerr << warnings;
  const std::string phase = fmt::format("{} {} {}", v1::Run::State_Name(run.state()),
                                        run.waiting_reason(), run.has_loss());
  const bool is_due = phase != last_phase_ || since_line_.seconds() >= kSecondsBetweenLines;
  if (!is_due || text == last_line_) return;
  std::cerr << bar(run, kWidestBar) + text + "\n";
  last_phase_ = phase;
  last_line_ = text;
  since_line_ = {};
}

void ProgressBar::finish(const v1::Run& run) {
  draw(run, true);
  std::string text =
      fmt::format("run {} {} at step {}", run.id(), v1::Run::State_Name(run.state()), run.step());
  if (run.state() == v1::Run::failed) {
    text += fmt::format(": {}\n{}see `muonctl logs {}`", printable(run.error()),
                        printable_lines(run.traceback()), run.id());
  } else if (run.state() == v1::Run::succeeded) {
    if (run.has_val_loss()) text += fmt::format(", val_loss {:.4f}", run.val_loss());
    text += ", fingerprint " + run.fingerprint();
  } else if (run.state() == v1::Run::paused) {
    text += fmt::format("; `muonctl resume {}` goes on", run.id());
  }
  std::cerr << text + "\n";
}

}  // namespace muond
