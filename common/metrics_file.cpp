#include "common/metrics_file.h"

#include <fcntl.h>

#include <algorithm>
#include <charconv>
#include <optional>

#include "common/json.h"

namespace muond {
namespace {

constexpr std::int64_t kLongestLine = 2048;
constexpr std::string_view kLineStart = R"({"step":)";

// The step of the line with which `text` starts, unless that line is torn.
std::optional<std::int64_t> step_of(std::string_view text) {
  const std::size_t end = text.find('\n');
  if (!text.starts_with(kLineStart) || end == std::string_view::npos) return std::nullopt;
  std::int64_t step = 0;
  std::from_chars(text.data() + kLineStart.size(), text.data() + end, step);
  return step;
}

// The offset at which the whole lines up to `step` end.
std::int64_t offset_after(const File& file, std::int64_t step) {
  std::int64_t low = 0;  // Always the start of a line, with no later step before it.
  std::int64_t high = file.size();
  while (high - low > 2 * kLongestLine) {
    const std::int64_t middle = low + (high - low) / 2;
    const std::string window = file.read_at(middle, 2 * kLongestLine);
    const std::size_t start = window.find('\n') + 1;
    const auto found = start == 0 ? std::nullopt : step_of(std::string_view(window).substr(start));
    if (found && *found <= step) {
      low = middle + static_cast<std::int64_t>(start);
    } else {
      high = middle;
    }
  }
  const std::string window = file.read_at(low, 4 * kLongestLine);
  std::string_view rest = window;
  for (auto found = step_of(rest); found && *found <= step; found = step_of(rest)) {
    rest.remove_prefix(rest.find('\n') + 1);
  }
  return low + static_cast<std::int64_t>(window.size() - rest.size());
}

}  // namespace

std::vector<v1::StepMetrics> read_metrics(const fs::path& path, std::int64_t after_step,
                                          std::int64_t limit) {
  std::vector<v1::StepMetrics> rows;
  if (!fs::exists(path)) return rows;
  const File file(path, O_RDONLY);
  const std::int64_t offset = offset_after(file, after_step);
  const std::int64_t available = std::max<std::int64_t>(0, file.size() - offset);
  const std::string window = file.read_at(offset, std::min(available, limit * kLongestLine));
  for (std::string_view rest = window; std::ssize(rows) < limit;) {
    const auto step = step_of(rest);
    if (!step) break;
    const std::size_t end = rest.find('\n');
    // A restart may have rewritten the file between the search and the read.
    if (*step > after_step) from_json(rest.substr(0, end), path.native(), rows.emplace_back());
    rest.remove_prefix(end + 1);
  }
  return rows;
}

MetricsWriter::MetricsWriter(const fs::path& path) : file_(path, O_RDWR | O_CREAT | O_APPEND) {}

void MetricsWriter::rewind_to(std::int64_t step) { file_.truncate(offset_after(file_, step)); }

void MetricsWriter::append(const v1::StepMetrics& row) { file_.write(to_json(row) + "\n"); }

}  // namespace muond
